"""The CPU platform's weight products, against the same in float64."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from eaacd_vllm.cpu import moe_ops
from eaacd_vllm.cpu.matmul import has_few_rows, head_linear, prepare_linear
from tests.support.server import environment

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def weights(*shape, dtype):
    noise = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=noise) / shape[-1] ** 0.5).to(dtype)


def assert_close(ours, exact):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= TOLERANCE[ours.dtype] * exact.norm()


@each_dtype
@pytest.mark.parametrize("rows", [(0,), (1,), (300,), (3, 5)], ids=str)
def test_the_head_projects_any_rows_and_keeps_its_weight(dtype, rows):
    weight, bias = weights(2500, 70, dtype=dtype), weights(2500, dtype=dtype)
    head = SimpleNamespace(weight=weight.clone())
    prepare_linear(head, remove_weight=False)
    x = weights(*rows, 140, dtype=dtype)[..., ::2]
    exact = F.linear(x.double(), weight.double(), bias.double())
    assert_close(head.cpu_linear(x, head.weight, bias), exact)
    assert torch.equal(head.weight, weight)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [2, 5])
def test_a_large_head_projects_a_few_rows_in_our_own_loop(rows, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weight, x = weights(8203, 1027, dtype=torch.float32), weights(rows, 1027, dtype=torch.float32)
    assert has_few_rows(x, weight[None], 1)
    assert_close(head_linear(x, weight), F.linear(x.double(), weight.double()))


@each_dtype
@pytest.mark.parametrize(
    ("rows", "size", "inner"),
    [(1, 96, 32), (2, 96, 32), (40, 96, 32), (1, 576, 512), (1, 640, 450), (5, 1702, 830)],
)
@pytest.mark.parametrize("skip_weighting", [False, True])
def test_experts(dtype, rows, size, inner, skip_weighting):
    gate_up, down = weights(6, 2 * inner, size, dtype=dtype), weights(6, size, inner, dtype=dtype)
    x = weights(rows, size, dtype=dtype) * 10
    gates, chosen = weights(rows, 6, dtype=torch.float32).softmax(-1).topk(3)

    prepared = [torch.empty_like(gate_up), torch.empty_like(down)]
    for weight, out in zip((gate_up, down), prepared, strict=True):
        moe_ops.prepack_moe_weight(weight, out, "vec")
    out = torch.empty_like(x)
    moe_ops.cpu_fused_moe(
        out, x, *prepared, None, None, gates, chosen.int(), skip_weighting, "silu", "vec"
    )

    gate, up = torch.einsum("td,tkid->tki", x.double(), gate_up[chosen].double()).chunk(2, -1)
    each = torch.einsum("tki,tkdi->tkd", F.silu(gate) * up, down[chosen].double())
    assert_close(out, (each if skip_weighting else each * gates[..., None]).sum(1))


def test_on_a_cpu_without_bfloat16_instructions():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    command += ["-k", "torch.bfloat16"]
    env = environment({"ONEDNN_MAX_CPU_ISA": "AVX2"})
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]


def test_small_experts_do_not_pay_for_importing_numba():
    program = """
import sys, torch
from eaacd_vllm.cpu import moe_ops
weight = torch.ones(2, 64, 64, dtype=torch.bfloat16)
moe_ops.prepack_moe_weight(weight, torch.empty_like(weight), "vec")
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
