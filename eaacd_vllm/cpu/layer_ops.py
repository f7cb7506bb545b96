"""The small layers between the products, in as few calls as each can be.

A product pushes the interpreter out of the CPU's caches, so every call after one is slow.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.cpu.registry import op


@op
def gelu_quick(out: Tensor, x: Tensor) -> None:
    """Of vision encoders, whose layer looks its kernel up even if it never calls it."""
    out.copy_(x * (1.702 * x).sigmoid())


def normalise_at_once(stock: Any, norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    gains = norm.weight.data
    if _is_left_to_vllm(x, gains) or norm.variance_size_override is not None:
        return stock(norm, x, residual)
    total = x if residual is None else x + residual
    normed = torch.from_numpy(_normed(total.numpy(), gains.numpy(), norm.variance_epsilon))
    return normed if residual is None else (normed, total)


def rotate_at_once(stock: Any, rope: Any, positions: Tensor, query: Tensor, key: Any = None) -> Any:
    table = rope.cos_sin_cache
    if _is_left_to_vllm(query, table) or key is None:
        return stock(rope, positions, query, key)
    how = positions.numpy().ravel(), table.numpy(), rope.head_size, rope.is_neox_style
    return tuple(torch.from_numpy(_rotated(x.numpy(), *how)) for x in (query, key))


def _is_left_to_vllm(x: Tensor, weight: Tensor) -> bool:
    return not x.dtype == weight.dtype == torch.float32 or torch.compiler.is_compiling()


@numba.njit(cache=True, fastmath={"reassoc"}, error_model="numpy")
def _normed(x: NDArray, gains: NDArray, epsilon: float) -> NDArray:
    rows = x.copy().reshape(-1, len(gains))
    for row in rows:
        row *= gains / np.float32(np.sqrt((row * row).sum() / len(row) + epsilon))
    return rows.reshape(x.shape)


@numba.njit(cache=True, boundscheck=True)
def _rotated(x: NDArray, positions: NDArray, table: NDArray, size: int, halves: bool) -> NDArray:
    """A head's channels pair up across its `halves`, or else with their neighbours."""
    heads, pairs = x.copy().reshape(len(positions), -1, size), table.shape[1] // 2
    for token, position in enumerate(positions):
        for head in heads[token]:
            for pair in range(pairs):
                cos, sin = table[position, pair], table[position, pairs + pair]
                i, j = (pair, pairs + pair) if halves else (2 * pair, 2 * pair + 1)
                head[i], head[j] = head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin
    return heads.reshape(x.shape)
