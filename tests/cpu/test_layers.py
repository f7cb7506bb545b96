"""The CPU platform's norm and rotation, against vLLM's own."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from eaacd_vllm.cpu.layer_ops import normalise_at_once, rotate_at_once


@pytest.fixture(autouse=True)
def configured():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.inference_mode():
        yield


def stock(layer):
    forward = type(layer).forward_native
    return getattr(forward, "__wrapped__", forward)


@pytest.mark.parametrize("shape", [(0,), (1,), (5, 3)], ids=str)
@pytest.mark.parametrize("adds", [False, True])
def test_the_norm(shape, adds):
    norm = RMSNorm(20, eps=0.1)
    norm.weight.normal_()
    x, residual = torch.randn(*shape, 40).chunk(2, -1)
    inputs = (x, residual) if adds else (x,)
    ours = normalise_at_once(None, norm, *inputs)
    torch.testing.assert_close(ours, stock(norm)(norm, *inputs))


@pytest.mark.parametrize("rotated", [16, 6])
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("tokens", [1, 7])
def test_the_rotation(rotated, halves, tokens):
    rope = RotaryEmbedding(16, rotated, 100, 1e4, halves, torch.float32)
    query, key, _ = torch.randn(tokens, 96).split([64, 16, 16], -1)
    inputs = torch.randint(100, (tokens,)), query, key.view(tokens, 1, 16)
    ours = rotate_at_once(None, rope, *inputs)
    torch.testing.assert_close(ours, stock(rope)(rope, *inputs))


def test_a_position_past_the_table_is_an_error():
    rope = RotaryEmbedding(16, 16, 100, 1e4, True, torch.float32)
    with pytest.raises(IndexError):
        rotate_at_once(None, rope, torch.tensor([100]), *torch.randn(2, 1, 16))
