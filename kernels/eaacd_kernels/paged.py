"""Reading vLLM's paged KV cache: what both attention kernels share."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels import fp8
from eaacd_kernels.fp8 import widen

Slots = tuple[Tensor, slice, Tensor]


class PagedKV(NamedTuple):
    """One layer's cache. Blocks outside a sliding window may have been freed, and may hold NaN.

    In a latent cache, `values` is a view of the first columns of `keys`.
    """

    keys: Tensor  # [blocks, G, block size, S], contiguous in S only
    values: Tensor  # with the same strides
    table: Tensor  # [requests, blocks per request]
    scale: float
    window: int  # positions a query sees, its own included
    sinks: Tensor | None = None  # [H]: a score that each head adds to its softmax's denominator
    key_scale: float = 1.0  # what an FP8 cache's numbers are multiplied by
    value_scale: float = 1.0

    def locate(self, request: Tensor | int, positions: Tensor) -> Slots:
        """The index of these positions in `keys` or `values`, which selects [positions, G, S]."""
        block_size = self.keys.shape[2]
        blocks = self.table[request, positions // block_size].long()
        return blocks, slice(None), positions % block_size

    def read(self, slots: Slots, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.decode(self.keys[slots], self.values[slots], dtype)

    def write(self, slots: Slots, key: Tensor, value: Tensor) -> None:
        self.keys[slots], self.values[slots] = self.encode(key, value)

    def rounded(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """What reading would give after writing these."""
        return self.decode(*self.encode(key, value), key.dtype)

    def encode(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        dtype = self.keys.dtype
        return fp8.encode(key, dtype, self.key_scale), fp8.encode(value, dtype, self.value_scale)

    def decode(self, key: Tensor, value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return fp8.decode(key, dtype, self.key_scale), fp8.decode(value, dtype, self.value_scale)


class Context(NamedTuple):
    """What the rows of one request can see, for the twins."""

    rows: Tensor  # [r]
    span: slice  # of l positions
    distance: Tensor  # [r, l]: how far back each position is from each row
    blocks: Tensor  # that hold the span

    def read(self, cache: Tensor) -> Tensor:
        """The span's keys or values, [G, l, S]. Whole pages copy far faster than single slots."""
        first = self.span.start % cache.shape[2]
        pages = cache.index_select(0, self.blocks).transpose(0, 1).flatten(1, 2)
        return pages[:, first : first + self.distance.shape[1]]


def contexts(cache: PagedKV, requests: Tensor, positions: Tensor) -> Iterator[Context]:
    """Rows of one request share a single read of its cache."""
    block_size = cache.keys.shape[2]
    for request in set(requests.tolist()):
        rows = (requests == request).nonzero()[:, 0]
        at = positions[rows]
        first, last = max(0, min(at.tolist()) - cache.window + 1), max(at.tolist())
        distance = at[:, None] - torch.arange(first, last + 1, device=at.device)
        blocks = cache.table[request, first // block_size : last // block_size + 1]
        yield Context(rows, slice(first, last + 1), distance, blocks)


@triton.jit
def locate(
    table: tl.tensor,
    at: tl.tensor,
    valid: tl.tensor,
    block_stride: int,
    slot_stride: int,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Offsets of positions `at` in the cache, which can be larger than int32 reaches."""
    block = tl.load(table + at // BLOCK_SIZE, valid, 0).to(tl.int64)
    return block * block_stride + (at % BLOCK_SIZE) * slot_stride


@triton.jit
def load_vectors(
    base: tl.tensor, offsets: tl.tensor, valid: tl.tensor, S: tl.constexpr, BLOCK_S: tl.constexpr
) -> tl.tensor:
    """One head-sized vector per offset, and zeros where not `valid`."""
    s = tl.arange(0, BLOCK_S)[None, :]
    return tl.load(base + offsets[:, None] + s, valid[:, None] & (s < S), 0)


@triton.jit
def load_cached(
    base: tl.tensor,
    offsets: tl.tensor,
    valid: tl.tensor,
    dtype: tl.constexpr,
    S: tl.constexpr,
    BLOCK_S: tl.constexpr,
    FP8: tl.constexpr,
) -> tl.tensor:
    """The same from a cache, without its scale. Every dtype holds FP8's numbers exactly."""
    vectors = load_vectors(base, offsets, valid, S, BLOCK_S)
    if FP8:
        vectors = widen(vectors, FP8).to(dtype)
    return vectors


def vector_shape(cache: PagedKV) -> dict[str, int]:
    """Compile-time arguments. A key is S + REST wide and a value S: only a latent has a REST."""
    size, rest = cache.values.shape[3], cache.keys.shape[3] - cache.values.shape[3]
    if rest and cache.values.data_ptr() != cache.keys.data_ptr():
        raise ValueError("Values of another size than the keys must be the keys' first columns.")
    return {
        "S": size,
        "REST": rest,
        "BLOCK_S": _side(size),
        "BLOCK_REST": _side(rest),
        "FP8": fp8.EXPONENT_BITS.get(cache.keys.dtype, 0),
    }


def tile_shape(query: Tensor, cache: PagedKV) -> dict[str, int]:
    """The same, with a tile's heads and positions. Shared memory holds few of a latent's width."""
    group, wide = query.shape[1] // cache.keys.shape[1], query.shape[2] > 256
    return vector_shape(cache) | {
        "GROUP": group,
        "BLOCK_SIZE": cache.keys.shape[2],
        "BLOCK_H": 16 if wide else _side(group),
        "BLOCK_L": 64 // query.element_size() if wide else 64,
    }


def _side(length: int) -> int:
    """`tl.dot` needs at least 16 along each side."""
    return max(16, triton.next_power_of_2(length))


def dense_heads(x: Tensor) -> Tensor:
    """[R, heads, S] with any row stride, so slices of a fused QKV output need no copy."""
    return x if x[:1].is_contiguous() else x.contiguous()
