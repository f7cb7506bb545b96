"""The earlier positions whose attention weight is above a limit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_BLOCK_L = 2048


def heavy_positions_torch(
    weights: Tensor, positions: Tensor, window: int, beta: Tensor, threshold: Tensor
) -> Tensor:
    """[R, L], from `weights` [R, L], which are read only where a row can see.

    A row's limit is its `threshold`, or `beta` times its mean weight if that is negative.
    Position 0 is an attention sink, so it is neither counted nor masked.
    """
    index = torch.arange(weights.shape[1], device=weights.device)
    distance = positions[:, None] - index
    weights = weights.where((index > 0) & (distance >= 0) & (distance < window), 0)
    mean = weights.sum(-1) / positions.clamp(1, window)
    limit = torch.where(threshold < 0, beta * mean, threshold)
    return (weights > limit[:, None]) & (distance > 0)


@triton.jit(do_not_specialize=["length"])
def _heavy_positions_kernel(
    weights: tl.tensor,
    positions: tl.tensor,
    betas: tl.tensor,
    thresholds: tl.tensor,
    mask: tl.tensor,
    length: int,
    window: int,
    BLOCK_L: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int32)
    first = tl.maximum(position - window + 1, 1)
    total = tl.zeros([BLOCK_L], tl.float32)
    for start in range(first, position + 1, BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)
        total += tl.load(weights + row * length + at, at <= position, 0.0)
    mean = tl.sum(total, 0) / tl.minimum(tl.maximum(position, 1), window)
    threshold = tl.load(thresholds + row)
    limit = tl.where(threshold < 0, tl.load(betas + row) * mean, threshold)
    for start in range(first, position, BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)
        weight = tl.load(weights + row * length + at, at < position, 0.0)
        tl.store(mask + row * length + at, weight > limit, at < position)


def heavy_positions_triton(
    weights: Tensor, positions: Tensor, window: int, beta: Tensor, threshold: Tensor
) -> Tensor:
    mask = weights.new_zeros(weights.shape, dtype=torch.bool)
    _heavy_positions_kernel[(len(weights),)](
        weights.contiguous(), positions.contiguous(), beta.contiguous(), threshold.contiguous(),
        mask, weights.shape[1], window, _BLOCK_L,
    )  # fmt: skip
    return mask


heavy_positions = dispatch(heavy_positions_triton, heavy_positions_torch)
