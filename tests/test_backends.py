"""The kernels without a GPU: run by Triton's interpreter, and compiled for an H100."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from eaacd_kernels import PagedKV
from eaacd_kernels.attention_weights import attention_weights_triton
from eaacd_kernels.cluster import cluster_triton
from eaacd_kernels.contrast import contrast_triton
from eaacd_kernels.entropy import expert_entropy_triton
from eaacd_kernels.masked_attention import masked_attention_triton
from eaacd_kernels.reliability import reliability_triton
from tests.support.server import INTERPRETER, environment

H100_SHARED_MEMORY = 227 * 1024


def test_kernels_under_the_interpreter():
    folder = Path(__file__).with_name("kernels")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder]
    run = subprocess.run(command, env=environment(INTERPRETER), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]


class Sm90:
    """As much of a Triton driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return "sm_90"

    def get_current_stream(self, device):
        return None


@pytest.fixture
def compiled(monkeypatch):
    """Launches compile their kernel, with the real arguments' specialisations, and run nothing."""
    kernels = []

    def compile_only(kernel, grid):
        return lambda *args, **options: kernels.append(kernel.warmup(*args, grid=grid, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", Sm90())
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    return kernels


@pytest.mark.parametrize(
    ("rows", "experts", "size", "vocab", "kv_heads", "head_size", "dtype"),
    [
        pytest.param(128, 60, 2048, 151_936, 16, 128, torch.bfloat16, id="qwen-128"),
        pytest.param(1, 8, 4096, 32_000, 16, 128, torch.float16, id="llama-moe-1"),
        pytest.param(8, 32, 1024, 49_155, 8, 64, torch.float32, id="granite-8"),
    ],
)
def test_kernels_compile_for_sm90(compiled, rows, experts, size, vocab, kv_heads, head_size, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    scores, leaders = (empty(rows, experts, dtype=kind) for kind in (torch.float32, torch.int32))
    expert_entropy_triton(empty(rows, experts, size), empty(vocab, size), empty(rows).bool())
    cluster_triton(empty(rows, experts, experts).float(), scores.bool(), empty(rows).float())
    reliability_triton(leaders, scores, scores, empty(rows, 2).float(), vocab)
    contrast_triton(empty(rows, 5, vocab), empty(rows).int())

    storage = empty(1000, kv_heads, 16, 2 * head_size)
    cache = PagedKV(*storage.chunk(2, 3), empty(rows, 512).int(), 0.1, 2**30)
    query, key, at = (
        empty(rows, 16, head_size),
        empty(rows, kv_heads, head_size),
        empty(rows).long(),
    )
    attention_weights_triton(query, cache, at, at, 8192)
    for mask in (None, empty(rows, 8192).bool()):
        masked_attention_triton(query, key, key, cache, at, at, mask, query)

    assert len({kernel.name for kernel in compiled}) == 9
    for kernel in compiled:
        assert kernel.asm["cubin"], kernel.name
        assert kernel.metadata.shared <= H100_SHARED_MEMORY, kernel.name
    if dtype != torch.float32:
        assert "wgmma" in compiled[0].asm["ptx"], "the projection must run on tensor cores"
