"""Attention weights over the paged cache, averaged over heads, with no [R, H, L] tensor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch, dot
from eaacd_kernels.dense import dense_weights
from eaacd_kernels.fp8 import as_bytes, decode
from eaacd_kernels.paged import (
    PagedKV,
    contexts,
    dense_heads,
    load_cached,
    load_vectors,
    locate,
    tile_shape,
)
from eaacd_kernels.slices import MAX_SLICES, attend, slices_of

_MAX_SPLITS = 64


def attention_weights_torch(
    query: Tensor, cache: PagedKV, requests: Tensor, positions: Tensor, length: int
) -> Tensor:
    """[R, `length`] weights from each `query` [R, H, S] to positions up to its own.

    Row r belongs to row `requests[r]` of the block table, and stands at `positions[r]`. What a row
    cannot see may hold anything, so `length` costs no time. The weights sum to less than 1 where
    there are sinks.
    """
    weights = query.new_zeros((len(query), length), dtype=torch.float32)
    for context in contexts(cache, requests, positions):
        keys = decode(context.read(cache.keys), torch.float32, cache.key_scale)
        visible = (context.distance >= 0) & (context.distance < cache.window)
        heads = dense_weights(query[context.rows], keys, visible, cache.scale, cache.sinks)
        weights[context.rows, context.span] = heads.mean((0, 1))
    return weights


# I_i = mean over heads h of exp(q_h·k_i·scale − lse_h), with lse_h from a first pass.
@triton.jit(do_not_specialize=["table_stride", "length"])
def _attention_weights_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    log_mass: tl.tensor,
    weights: tl.tensor,
    query_stride: int,
    block_stride: int,
    head_stride: int,
    slot_stride: int,
    table_stride: int,
    length: int,
    scale: float,
    window: int,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
    REST: tl.constexpr,
    FP8: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_L: tl.constexpr,
    MAX_SLICES: tl.constexpr,
) -> None:
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    end = tl.load(positions + row).to(tl.int32) + 1
    table += tl.load(requests + row) * table_stride
    query += row * query_stride
    dtype: tl.constexpr = query.dtype.element_ty
    slices, used = slices_of(spans, row, MAX_SLICES)

    for start in range(tl.maximum(end - window, 0) + split * BLOCK_L, end, splits * BLOCK_L):
        at = start + tl.arange(0, BLOCK_L)
        valid = at < end
        offsets = locate(table, at, valid, block_stride, slot_stride, BLOCK_SIZE)
        total = tl.zeros([BLOCK_L], tl.float32)
        for kv_head in range(G):
            k = load_cached(keys, offsets, valid, dtype, S, BLOCK_S, FP8)
            if REST:
                k_rest = load_cached(keys + S, offsets, valid, dtype, REST, BLOCK_REST, FP8)
            for first in range(0, GROUP, BLOCK_H):
                member = first + tl.arange(0, BLOCK_H)
                head, real = kv_head * GROUP + member, member < GROUP
                q = load_vectors(query, head * (S + REST), real, S, BLOCK_S)
                scores = dot(q, tl.trans(k), tl.zeros([BLOCK_H, BLOCK_L], tl.float32))
                if REST:
                    q_rest = load_vectors(query + S, head * (S + REST), real, REST, BLOCK_REST)
                    scores = dot(q_rest, tl.trans(k_rest), scores)
                parts = log_mass + slices[None, :] * G * GROUP + head[:, None]
                parts = tl.load(parts, real[:, None] & used[None, :], -1e30)
                top = tl.max(parts, 1)
                lse = top + tl.log(tl.sum(tl.exp(parts - top[:, None]), 1))
                scores = scores * scale - lse[:, None]
                total += tl.sum(tl.exp(tl.where(real[:, None] & valid[None, :], scores, -1e30)), 0)
            offsets += head_stride
        tl.store(weights + row * length + at, total / (G * GROUP), valid)


def attention_weights_triton(
    query: Tensor, cache: PagedKV, requests: Tensor, positions: Tensor, length: int
) -> Tensor:
    query = dense_heads(query)
    spans, log_mass, _ = attend(query, cache, requests, positions, None, scores_only=True)
    weights = query.new_empty((len(query), length), dtype=torch.float32)
    shape = tile_shape(query, cache)
    splits = min(_MAX_SPLITS, triton.cdiv(length, shape["BLOCK_L"]))
    _attention_weights_kernel[(len(query), splits)](
        query, as_bytes(cache.keys), cache.table, requests, positions, spans, log_mass, weights,
        query.stride(0), *cache.keys.stride()[:3], cache.table.stride(0), length,
        cache.scale * cache.key_scale, cache.window, cache.keys.shape[1], **shape,
        MAX_SLICES=MAX_SLICES, num_stages=2,
    )  # fmt: skip
    return weights


attention_weights = dispatch(attention_weights_triton, attention_weights_torch)
