"""Lengths and cosine distances of points that lie close together.

1 − cos would cancel, so with u_e the unit vectors less their mean,  d(i, j) = ‖u_i − u_j‖² / 2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_TILE_ELEMENTS = 8192


def geometry_torch(centre: Tensor, offsets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`scale` × the lengths [R, K], and the exactly symmetric distances [R, K, K].

    The points are `centre` [R, 1, D], float32, plus `offsets` [R, K, D].
    """
    points = centre + offsets
    length = points.norm(dim=-1, keepdim=True)
    points /= length.clamp(min=1e-30)
    points -= points.mean(1, keepdim=True)
    inner = points @ points.mT
    square = inner.diagonal(dim1=1, dim2=2)
    distance = (square[:, :, None] + square[:, None, :] - (inner + inner.mT)) / 2
    return length[..., 0] * scale, distance


@triton.jit
def _load_points(
    centre: tl.tensor, offsets: tl.tensor, e: tl.tensor, d: tl.tensor, K: int, D: int
) -> tl.tensor:
    inside = (e < K) & (d < D)
    offset = tl.load(offsets + e * D + d, inside, 0.0).to(tl.float32)
    return tl.where(inside, tl.load(centre + d, d < D, 0.0) + offset, 0.0)


@triton.jit
def _directions_kernel(
    centre: tl.tensor,
    offsets: tl.tensor,
    out_length: tl.tensor,
    out_directions: tl.tensor,
    scale: float,
    K: tl.constexpr,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    e = tl.arange(0, BLOCK_K)[:, None]
    centre += row * D
    offsets += row * K * D
    squares = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for start in range(0, D, BLOCK_D):
        points = _load_points(centre, offsets, e, start + tl.arange(0, BLOCK_D)[None, :], K, D)
        squares += points * points
    length = tl.sqrt(tl.sum(squares, 1))[:, None]
    tl.store(out_length + row * K + e, length * scale, e < K)

    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)[None, :]
        units = _load_points(centre, offsets, e, d, K, D) / tl.maximum(length, 1e-30)
        centred = units - (tl.sum(units, 0) / K)[None, :]
        tl.store(out_directions + (row * K + e) * D + d, centred, (e < K) & (d < D))


@triton.jit
def _distance_kernel(
    inner: tl.tensor, out: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * K * K
    i, j = tl.program_id(1), tl.arange(0, BLOCK_K)
    inner += first
    squares = tl.load(inner + i * K + i) + tl.load(inner + j * K + j, j < K, 0.0)
    products = tl.load(inner + i * K + j, j < K, 0.0) + tl.load(inner + j * K + i, j < K, 0.0)
    tl.store(out + first + i * K + j, (squares - products) / 2, j < K)


def geometry_triton(centre: Tensor, offsets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    rows, experts, size = offsets.shape
    block = triton.next_power_of_2(experts)
    length, directions = centre.new_empty((rows, experts)), centre.new_empty(offsets.shape)
    _directions_kernel[(rows,)](
        centre.contiguous(), offsets.contiguous(), length, directions, scale, experts, size,
        block, min(_TILE_ELEMENTS // block, triton.next_power_of_2(size)), num_warps=8,
    )  # fmt: skip
    inner = directions @ directions.mT
    distance = torch.empty_like(inner)
    _distance_kernel[(rows, experts)](inner, distance, experts, block, num_warps=1)
    return length, distance


geometry = dispatch(geometry_triton, geometry_torch)
