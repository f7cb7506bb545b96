"""Attention for a token that is run again: the cache before it, less a mask, and its fresh self."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch
from eaacd_kernels.dense import dense_attention
from eaacd_kernels.fp8 import rounded
from eaacd_kernels.paged import PagedKV, contexts, dense_heads, load_vectors, vector_shape
from eaacd_kernels.slices import MAX_SLICES, attend, slices_of


def masked_attention_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedKV,
    requests: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    out: Tensor,
) -> None:
    """Write [R, H, S] to the contiguous `out`. `mask` [R, L] is true at hidden positions.

    `key` and `value` [R, G, S] stand in for what the cache holds at each row's own position,
    and are rounded as it would round them. With a latent cache, `value` and `out` have its values'
    size.
    """
    key, value = cache.rounded(key, value)
    for context in contexts(cache, requests, positions):
        rows = context.rows
        visible = (context.distance > 0) & (context.distance < cache.window)
        if mask is not None:
            visible &= ~mask[rows, context.span]
        # The fresh tokens follow the cached ones, each visible to its own row alone.
        keys, values = cache.decode(context.read(cache.keys), context.read(cache.values), key.dtype)
        out[rows] = dense_attention(
            query[rows],
            torch.cat([keys, key[rows].transpose(0, 1)], 1),
            torch.cat([values, value[rows].transpose(0, 1)], 1),
            torch.cat([visible, rows[:, None] == rows], 1),
            cache.scale,
            cache.sinks,
        )


@triton.jit
def _product(
    query: tl.tensor,
    key: tl.tensor,
    key_scale: tl.tensor,
    S: tl.constexpr,
    BLOCK_S: tl.constexpr,
    FP8: tl.constexpr,
) -> tl.tensor:
    s = tl.arange(0, BLOCK_S)
    k = rounded(tl.load(key + s, s < S, 0.0).to(tl.float32), key_scale, FP8)
    return tl.sum(tl.load(query + s, s < S, 0.0).to(tl.float32) * k, 0)


# The softmax-weighted mean of the slices' outputs, with the fresh token as one more slice.
@triton.jit
def _masked_attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    log_mass: tl.tensor,
    outputs: tl.tensor,
    out: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    scale: float,
    key_scale: float,
    value_scale: float,
    GROUP: tl.constexpr,
    MAX_SLICES: tl.constexpr,
    S: tl.constexpr,
    REST: tl.constexpr,
    FP8: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    query += row * query_stride + head * (S + REST)
    key += row * key_stride + head // GROUP * (S + REST)
    own_score = _product(query, key, key_scale, S, BLOCK_S, FP8) * scale
    if REST:
        own_score += _product(query + S, key + S, key_scale, REST, BLOCK_REST, FP8) * scale
    s = tl.arange(0, BLOCK_S)
    v = tl.load(value + row * value_stride + head // GROUP * S + s, s < S, 0.0).to(tl.float32)
    v = rounded(v, value_scale, FP8)

    slot = row * tl.num_programs(1) + head
    slices, used = slices_of(spans, row, MAX_SLICES)
    slices = slices * tl.num_programs(1) + head
    scores = tl.load(log_mass + slices, used, float("-inf"))
    top = tl.maximum(tl.max(scores, 0), own_score)
    weights, own_weight = tl.exp(scores - top), tl.exp(own_score - top)
    total = tl.sum(weights[:, None] * load_vectors(outputs, slices * S, used, S, BLOCK_S), 0)
    tl.store(
        out + slot * S + s, (total + own_weight * v) / (tl.sum(weights, 0) + own_weight), s < S
    )


def masked_attention_triton(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedKV,
    requests: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    out: Tensor,
) -> None:
    query, key, value = map(dense_heads, (query, key, value))
    rows, heads, size = query.shape
    slices = attend(query, cache, requests, positions, mask, scores_only=False)
    _masked_attention_kernel[(rows, heads)](
        query, key, value, *slices, out, query.stride(0), key.stride(0), value.stride(0),
        cache.scale, cache.key_scale, cache.value_scale, heads // key.shape[1], MAX_SLICES,
        **vector_shape(cache), num_warps=2 if size <= 256 else 8,
    )  # fmt: skip


masked_attention = dispatch(masked_attention_triton, masked_attention_torch)
