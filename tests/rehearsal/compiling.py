"""Compiles a recorded launch for a card, and reads what the binary needs from it."""

import importlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class Pointer:
    """All that Triton's compiler takes from a tensor."""

    dtype: torch.dtype
    address: int

    @classmethod
    def of(cls, tensor):
        return cls(tensor.dtype, tensor.data_ptr())

    def data_ptr(self):
        return self.address


@dataclass(frozen=True)
class KernelLaunch:
    """Launches are equal if Triton would run the same binary for them."""

    module: str
    name: str
    variant: str
    args: tuple = field(compare=False, repr=False)
    kwargs: dict = field(compare=False, repr=False)


class Needs(NamedTuple):
    shared: int  # bytes a block
    registers: int  # a block
    tensor_memory: int  # columns
    spilled: int  # bytes a thread
    tensor_cores: bool
    tf32: bool


def compile_for(card):
    """As much of a driver as compiling needs. Triton keeps its binaries by device number."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.sm, 32),
        get_current_device=lambda: card.sm,
        get_current_stream=lambda _: None,
    )
    triton.runtime.driver.set_active(driver)


def needs(launch, card):
    # Else vLLM, finding no GPU, would not jit the helpers that our noise kernel calls.
    os.environ.update(CUDA_VISIBLE_DEVICES="", EAACD_CPU_PLATFORM="0")
    compile_for(card)
    source = getattr(importlib.import_module(launch.module), launch.name)
    kernel = source.warmup(*launch.args, grid=(1,), **launch.kwargs)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as binary:
        binary.write(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    metadata, ptx = kernel.metadata, kernel.asm["ptx"]
    return Needs(
        shared=metadata.shared,
        registers=registers * 32 * metadata.num_warps,
        tensor_memory=metadata.tmem_size or 0,
        spilled=stack,
        tensor_cores=bool(re.search(r"tcgen05\.mma|wgmma|mma\.sync", ptx)),
        tf32=".tf32" in ptx,
    )
