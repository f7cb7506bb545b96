"""Reading vLLM's paged KV cache: what both attention kernels share."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import INTERPRETED, dot

BLOCK_POSITIONS = 64
_PROGRAMS = 1 if INTERPRETED else 256  # enough to fill a large GPU
MAX_SLICES = 32  # of one row's context
_BLOCK_ROWS = 256  # rows that share their spare programs


class PagedKV(NamedTuple):
    """One layer's cache. Blocks outside a sliding window may have been freed, and may hold NaN."""

    keys: Tensor  # [blocks, G, block size, S], contiguous in S only
    values: Tensor  # with the same strides
    table: Tensor  # [requests, blocks per request]
    scale: float
    window: int  # positions a query sees, its own included

    def locate(self, request: Tensor | int, positions: Tensor) -> tuple[Tensor, slice, Tensor]:
        """The index of these positions in `keys` or `values`, which selects [positions, G, S]."""
        block_size = self.keys.shape[2]
        blocks = self.table[request, positions // block_size].long()
        return blocks, slice(None), positions % block_size


class Slices(NamedTuple):
    """Attention over each of N slices of the rows' contexts."""

    spans: Tensor  # [R, 2]: a row's first slice, and how many it has
    log_mass: Tensor  # [N, H]: the log-sum-exp of the scores
    outputs: Tensor | None  # [N, H, S]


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
    return tl.load(base + offsets[:, None] + s, valid[:, None] & (s < S), 0.0)


@triton.jit
def _find_slice(
    positions: tl.tensor,
    rows: int,
    window: int,
    BLOCK_R: tl.constexpr,
    BLOCK_L: tl.constexpr,
    MAX_SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, its slice of that row, and how many the row has: none if it is idle.

    Each row gets one program, and a share of the spare ones by the length of its context.
    """
    row = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    seen = tl.minimum(tl.load(positions + row, row < rows, -1).to(tl.int32) + 1, window)
    tiles = tl.cdiv(seen, BLOCK_L)
    spare = tl.num_programs(0) - tl.minimum(rows, BLOCK_R)
    slices = tl.minimum(1 + spare * tiles // tl.sum(tiles, 0), tl.minimum(tiles, MAX_SLICES))
    index = tl.program_id(0) - (tl.cumsum(slices, 0) - slices)
    ours = (index >= 0) & (index < slices)
    return (
        tl.sum(tl.where(ours, row, 0), 0).to(tl.int64),
        tl.sum(tl.where(ours, index, 0), 0),
        tl.sum(tl.where(ours, slices, 0), 0),
    )


# Flash decoding: each program takes a slice of one row's context for one KV head's queries.
@triton.jit(do_not_specialize=["table_stride", "mask_stride", "rows"])
def _attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    out_spans: tl.tensor,
    out_log_mass: tl.tensor,
    out_values: tl.tensor,
    query_stride: int,
    block_stride: int,
    head_stride: int,
    slot_stride: int,
    table_stride: int,
    mask_stride: int,
    rows: int,
    scale: float,
    window: int,
    OWN_POSITION: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    MAX_SLICES: tl.constexpr,
) -> None:
    row, split, splits = _find_slice(positions, rows, window, BLOCK_R, BLOCK_L, MAX_SLICES)
    if splits == 0:
        return
    slot = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    tl.store(out_spans + 2 * row, slot, (split == 0) & (kv_head == 0))
    tl.store(out_spans + 2 * row + 1, splits, (split == 0) & (kv_head == 0))
    position = tl.load(positions + row).to(tl.int32)
    first, end = tl.maximum(position - window + 1, 0), position + OWN_POSITION
    table += tl.load(requests + row) * table_stride
    real = tl.arange(0, BLOCK_H) < GROUP
    head = kv_head * GROUP + tl.arange(0, BLOCK_H)
    q = load_vectors(query + row * query_stride, head * S, real, S, BLOCK_S)

    top = tl.full([BLOCK_H], -1e30, tl.float32)  # finite, so an all-masked tile gives no NaN
    mass = tl.zeros([BLOCK_H], tl.float32)
    total = tl.zeros([BLOCK_H, BLOCK_S], tl.float32)
    for start in range(first + split * BLOCK_L, end, splits * BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)
        valid = at < end
        if mask is not None:
            valid &= tl.load(mask + row * mask_stride + at, valid, 1) == 0
        offsets = locate(table, at, valid, block_stride, slot_stride, BLOCK_SIZE)
        k = load_vectors(keys + kv_head * head_stride, offsets, valid, S, BLOCK_S)
        scores = dot(q, tl.trans(k), tl.zeros([BLOCK_H, BLOCK_L], tl.float32)) * scale
        scores = tl.where(valid[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, p = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, mass = new_top, mass * decay + tl.sum(p, 1)
        if out_values is not None:
            v = load_vectors(values + kv_head * head_stride, offsets, valid, S, BLOCK_S)
            total = dot(p.to(v.dtype), v, total * decay[:, None])

    mass = tl.maximum(mass, 1e-30)
    out = slot * tl.num_programs(1) * GROUP + head
    tl.store(out_log_mass + out, top + tl.log(mass), real)
    if out_values is not None:
        s = tl.arange(0, BLOCK_S)[None, :]
        tl.store(out_values + out[:, None] * S + s, total / mass[:, None], real[:, None] & (s < S))


@triton.jit
def slices_of(
    spans: tl.tensor, row: tl.tensor, MAX_SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places that a row's slices may have in `Slices`, and which of them it has."""
    index = tl.arange(0, MAX_SLICES)
    return tl.load(spans + 2 * row).to(tl.int64) + index, index < tl.load(spans + 2 * row + 1)


def tile_shape(query: Tensor, cache: PagedKV) -> dict[str, int]:
    """The compile-time shape arguments. `tl.dot` needs at least 16 along each side."""
    group, size = query.shape[1] // cache.keys.shape[1], query.shape[2]
    return {
        "GROUP": group,
        "S": size,
        "BLOCK_SIZE": cache.keys.shape[2],
        "BLOCK_H": max(16, triton.next_power_of_2(group)),
        "BLOCK_S": max(16, triton.next_power_of_2(size)),
        "BLOCK_L": BLOCK_POSITIONS,
    }


def dense_heads(x: Tensor) -> Tensor:
    """[R, heads, S] with any row stride, so slices of a fused QKV output need no copy."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def attend(
    query: Tensor,
    cache: PagedKV,
    requests: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    *,
    scores_only: bool,
) -> Slices:
    """With `scores_only` the context includes the row's own position, and there is no output."""
    rows, heads, size = query.shape
    kv_heads = cache.keys.shape[1]
    together, blocks = min(rows, _BLOCK_ROWS), triton.cdiv(rows, _BLOCK_ROWS)
    programs = min(max(2 * together, triton.cdiv(_PROGRAMS, kv_heads)), together * MAX_SLICES)
    if blocks > 1:  # a prefill, whose rows are many and alike
        programs = together
    log_mass = query.new_empty((blocks * programs, heads), dtype=torch.float32)
    slices = Slices(
        query.new_empty((rows, 2), dtype=torch.int32),
        log_mass,
        None if scores_only else log_mass.new_empty((*log_mass.shape, size)),
    )
    # The block table's look-up takes stages too, so five are what double-buffer keys and values.
    stages = 5 if size * query.element_size() <= 256 else 2
    _attend_kernel[(programs, kv_heads, blocks)](
        query, cache.keys, cache.values, cache.table, requests, positions, mask, *slices,
        query.stride(0), *cache.keys.stride()[:3], cache.table.stride(0),
        0 if mask is None else mask.stride(0), rows, cache.scale, cache.window,
        OWN_POSITION=int(scores_only), **tile_shape(query, cache), BLOCK_R=_BLOCK_ROWS,
        MAX_SLICES=MAX_SLICES, num_stages=stages,
    )  # fmt: skip
    return slices
