"""Attention over slices of each row's context: the first half of both attention kernels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import INTERPRETED, dot
from eaacd_kernels.fp8 import as_bytes
from eaacd_kernels.paged import PagedKV, load_cached, load_vectors, locate, tile_shape

_PROGRAMS = 1 if INTERPRETED else 256  # enough to fill a large GPU
MAX_SLICES = 32  # of one row's context
_BLOCK_ROWS = 256  # rows that share their spare programs


class Slices(NamedTuple):
    """Attention over each of N slices of the rows' contexts."""

    spans: Tensor  # [R, 2]: a row's first slice, and how many it has
    log_mass: Tensor  # [N, H]: the log-sum-exp of the scores, with any sink in a row's first
    outputs: Tensor | None  # [N, H, S]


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


# Flash decoding: a program takes a slice of one row's context, for a tile of one KV head's queries.
@triton.jit(do_not_specialize=["table_stride", "mask_stride", "rows"])
def _attend_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    sinks: tl.tensor,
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
    value_scale: float,
    window: int,
    OWN_POSITION: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
    REST: tl.constexpr,
    FP8: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    MAX_SLICES: tl.constexpr,
) -> None:
    row, split, splits = _find_slice(positions, rows, window, BLOCK_R, BLOCK_L, MAX_SLICES)
    if splits == 0:
        return
    slot = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    tiles: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    kv_head = (tl.program_id(1) // tiles).to(tl.int64)
    tl.store(out_spans + 2 * row, slot, (split == 0) & (tl.program_id(1) == 0))
    tl.store(out_spans + 2 * row + 1, splits, (split == 0) & (tl.program_id(1) == 0))
    position = tl.load(positions + row).to(tl.int32)
    first, end = tl.maximum(position - window + 1, 0), position + OWN_POSITION
    table += tl.load(requests + row) * table_stride
    keys += kv_head * head_stride
    values += kv_head * head_stride
    member = tl.program_id(1) % tiles * BLOCK_H + tl.arange(0, BLOCK_H)
    head, real = kv_head * GROUP + member, member < GROUP
    query += row * query_stride
    q = load_vectors(query, head * (S + REST), real, S, BLOCK_S)
    if REST:
        q_rest = load_vectors(query + S, head * (S + REST), real, REST, BLOCK_REST)

    top = tl.full([BLOCK_H], -1e30, tl.float32)  # finite, so an all-masked tile gives no NaN
    mass = tl.zeros([BLOCK_H], tl.float32)
    if sinks is not None:  # in the row's first slice, so that it counts once
        top = tl.maximum(tl.load(sinks + head, real & (split == 0), -1e30).to(tl.float32), top)
        mass = (top > -1e30).to(tl.float32)
    total = tl.zeros([BLOCK_H, BLOCK_S], tl.float32)
    for start in range(first + split * BLOCK_L, end, splits * BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)
        valid = at < end
        if mask is not None:
            valid &= tl.load(mask + row * mask_stride + at, valid, 1) == 0
        offsets = locate(table, at, valid, block_stride, slot_stride, BLOCK_SIZE)
        k = load_cached(keys, offsets, valid, q.dtype, S, BLOCK_S, FP8)
        scores = dot(q, tl.trans(k), tl.zeros([BLOCK_H, BLOCK_L], tl.float32))
        if REST:
            k_rest = load_cached(keys + S, offsets, valid, q.dtype, REST, BLOCK_REST, FP8)
            scores = dot(q_rest, tl.trans(k_rest), scores)
        scores = tl.where(valid[None, :], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, p = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, mass = new_top, mass * decay + tl.sum(p, 1)
        if out_values is not None:
            v = k if REST else load_cached(values, offsets, valid, q.dtype, S, BLOCK_S, FP8)
            total = dot(p.to(v.dtype), v, total * decay[:, None])

    mass = tl.maximum(mass, 1e-30)
    out = slot.to(tl.int64) * (tl.num_programs(1) // tiles) * GROUP + head
    tl.store(out_log_mass + out, top + tl.log(mass), real)
    if out_values is not None:
        s = tl.arange(0, BLOCK_S)[None, :]
        total *= value_scale / mass[:, None]
        tl.store(out_values + out[:, None] * S + s, total, real[:, None] & (s < S))


@triton.jit
def slices_of(
    spans: tl.tensor, row: tl.tensor, MAX_SLICES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places that a row's slices may have in `Slices`, and which of them it has."""
    index = tl.arange(0, MAX_SLICES)
    return tl.load(spans + 2 * row).to(tl.int64) + index, index < tl.load(spans + 2 * row + 1)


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
    shape = tile_shape(query, cache)
    tiles = cache.keys.shape[1] * triton.cdiv(shape["GROUP"], shape["BLOCK_H"])
    together, blocks = min(rows, _BLOCK_ROWS), triton.cdiv(rows, _BLOCK_ROWS)
    programs = min(max(2 * together, triton.cdiv(_PROGRAMS, tiles)), together * MAX_SLICES)
    if blocks > 1:  # a prefill, whose rows are many and alike
        programs = together
    log_mass = query.new_empty((blocks * programs, heads), dtype=torch.float32)
    slices = Slices(
        query.new_empty((rows, 2), dtype=torch.int32),
        log_mass,
        None if scores_only else log_mass.new_empty((*log_mass.shape, shape["S"])),
    )
    # The block table's look-up takes stages too, so five are what double-buffer keys and values.
    stages = 5 if size * query.element_size() <= 256 else 2
    _attend_kernel[(programs, tiles, blocks)](
        query, as_bytes(cache.keys), as_bytes(cache.values), cache.table, requests, positions, mask,
        cache.sinks, *slices, query.stride(0), *cache.keys.stride()[:3], cache.table.stride(0),
        0 if mask is None else mask.stride(0), rows, cache.scale * cache.key_scale,
        cache.value_scale, cache.window, OWN_POSITION=int(scores_only), **shape,
        BLOCK_R=_BLOCK_ROWS, MAX_SLICES=MAX_SLICES, num_stages=stages,
    )  # fmt: skip
    return slices
