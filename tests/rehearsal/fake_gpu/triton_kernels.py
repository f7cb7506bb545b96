"""Triton's launcher. Nothing is compiled here; our launches are kept, to be compiled later."""

import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import compute_cache_key

from tests.rehearsal.compiling import KernelLaunch, Pointer, compile_for


def install(device):
    compile_for(device.card)

    def run(kernel, *args, grid, warmup, **kwargs):
        if kernel.module.startswith("eaacd_"):
            _, keys, _, _, bind = kernel.device_caches[device.card.sm]
            arguments, specialisation, options = bind(*args, **kwargs)
            variant = (
                kernel.module,
                kernel.__name__,
                compute_cache_key(keys, specialisation, options),
            )
            if variant not in device.kernels:
                device.synchronise(f"Compiling {kernel.__name__}")
                args, kwargs = tree_map_only(Tensor, Pointer.of, (args, kwargs))
                device.kernels[variant] = KernelLaunch(*variant, args, kwargs)
            grid = grid(arguments) if callable(grid) else grid
            if max(grid[1:], default=1) > 65_535:
                raise ValueError(f"{kernel.__name__} has a grid of {grid}, which CUDA refuses.")
        if not warmup:
            device.launch(f"triton::{kernel.__name__}")

    triton.JITFunction.run = run
