"""A float32 engine holds a bfloat16 checkpoint's matrices as stored, and rounds no other's."""

import ctypes

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import build_checkpoint
from tests.support.compare import assert_matches_reference, random_prompt
from tests.support.offline import offline
from tests.support.reference import Reference

pytestmark = [pytest.mark.slow, pytest.mark.older]


def experts_dtypes(model):
    return {weight.dtype for name, weight in model.named_parameters() if "w13_weight" in name}


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float32], ids=["bfloat16", "mixed"])
def test_no_digit_of_a_checkpoint_is_lost(tmp_path, held):
    path = build_checkpoint("olmoe", tmp_path)
    if held == torch.float32:  # its config still says bfloat16, and most of it loads first
        tensors = load_file(path / "model.safetensors")
        last = max(name for name in tensors if "o_proj" in name)
        tensors[last] = tensors[last].float() * 1.002
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    with offline(path, "eaacd") as engine:
        assert engine.llm.apply_model(experts_dtypes) == [{held}]
        assert ctypes.CDLL(torch._C.__file__).omp_get_max_active_levels() == 1
        assert_matches_reference(engine, Reference(path), random_prompt(50), {})
