"""The CPU platform's weight products, against the same in float64."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from eaacd_vllm.cpu import moe_ops
from eaacd_vllm.cpu.weights import multiply_as_stored, product
from tests.support.server import environment

FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {FLOAT: 1e-6, BRAIN: 1e-2, HALF: 1e-3}
each_dtype = pytest.mark.parametrize(
    ("dtype", "stored"), [(FLOAT, FLOAT), (FLOAT, BRAIN), (BRAIN, BRAIN), (HALF, HALF)], ids=str
)


def weights(*shape, dtype):
    noise = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=noise) / shape[-1] ** 0.5).to(dtype)


def assert_close(ours, exact):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= TOLERANCE[ours.dtype] * exact.norm()


def loaded(weight, dtype, is_head=False):
    layer = SimpleNamespace(weight=torch.nn.Parameter(weight, False), params_dtype=dtype)
    multiply_as_stored(None, layer, remove_weight=not is_head)
    return layer


@each_dtype
@pytest.mark.parametrize("rows", [(0,), *((n,) for n in range(1, 8)), (301,), (3, 5)], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (203, 96), (10, 70)])
def test_a_layer_takes_any_shape(dtype, stored, rows, outputs, inputs):
    weight, bias = weights(outputs, inputs, dtype=stored), weights(outputs, dtype=dtype) + 1
    layer = loaded(weight, dtype)
    x = weights(*rows, 2 * inputs, dtype=dtype)[..., ::2]
    ours = layer.cpu_linear(x, layer.weight, bias)
    assert ours.dtype == layer.weight.dtype == dtype
    assert_close(ours, F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("stored", [FLOAT, BRAIN], ids=str)
def test_a_head_keeps_its_weight_and_loses_no_digit(stored):
    weight, x = weights(2500, 64, dtype=stored).float(), weights(3, 64, dtype=FLOAT)
    head = loaded(weight.clone(), FLOAT, is_head=True)
    assert torch.equal(head.weight, weight)
    assert_close(head.cpu_linear(x, head.weight, None), F.linear(x.double(), weight.double()))


@each_dtype
def test_a_row_s_result_does_not_depend_on_its_batch(dtype, stored):
    stack, x = weights(5, 130, 256, dtype=stored), weights(23, 256, dtype=dtype)
    chosen = weights(23, 5, dtype=FLOAT).topk(2).indices.int()
    alone = [product(x[i, None], stack, chosen[i, None]) for i in range(len(x))]
    assert torch.equal(product(x, stack, chosen), torch.cat(alone))


@each_dtype
@pytest.mark.parametrize(("rows", "size", "inner"), [(0, 32, 32), (1, 96, 32), (40, 544, 160)])
@pytest.mark.parametrize("skip_weighting", [False, True])
def test_experts(dtype, stored, rows, size, inner, skip_weighting):
    gate_up, down = weights(6, 2 * inner, size, dtype=stored), weights(6, size, inner, dtype=stored)
    x = weights(rows, size, dtype=dtype) * 10
    gates, chosen = weights(rows, 6, dtype=FLOAT).softmax(-1).topk(3)
    out = torch.empty_like(x)
    moe_ops.cpu_fused_moe(
        out, x, gate_up, down, None, None, gates, chosen.int(), skip_weighting, "silu", "vec"
    )

    gate, up = torch.einsum("td,tkid->tki", x.double(), gate_up[chosen].double()).chunk(2, -1)
    each = torch.einsum("tki,tkdi->tkd", F.silu(gate) * up, down[chosen].double())
    assert_close(out, (each if skip_weighting else each * gates[..., None]).sum(1))


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="the tests above were on AVX2")
def test_on_avx2_alone():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    env = environment({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"})
    run = subprocess.run([*command, "-k", "not avx2"], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]
