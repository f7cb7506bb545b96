"""Attention for a token that is run again: the cache before it, less a mask, and its fresh self."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch
from eaacd_kernels.paged import (
    MAX_SLICES,
    PagedKV,
    attend,
    contexts,
    dense_heads,
    load_vectors,
    slices_of,
)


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

    `key` and `value` [R, G, S] stand in for what the cache holds at each row's own position.
    """
    for context in contexts(cache, requests, positions):
        rows = context.rows
        visible = (context.distance > 0) & (context.distance < cache.window)
        if mask is not None:
            visible &= ~mask[rows, context.span]
        # The fresh tokens follow the cached ones, each visible to its own row alone.
        heads = F.scaled_dot_product_attention(
            query[rows].transpose(0, 1)[None],
            torch.cat([context.read(cache.keys), key[rows].transpose(0, 1)], 1)[None],
            torch.cat([context.read(cache.values), value[rows].transpose(0, 1)], 1)[None],
            attn_mask=torch.cat([visible, rows[:, None] == rows], 1),
            scale=cache.scale,
            enable_gqa=True,
        )
        out[rows] = heads[0].transpose(0, 1)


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
    GROUP: tl.constexpr,
    S: tl.constexpr,
    MAX_SLICES: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    s = tl.arange(0, BLOCK_S)
    q = tl.load(query + row * query_stride + head * S + s, s < S, 0.0).to(tl.float32)
    k = tl.load(key + row * key_stride + head // GROUP * S + s, s < S, 0.0).to(tl.float32)
    v = tl.load(value + row * value_stride + head // GROUP * S + s, s < S, 0.0).to(tl.float32)
    own_score = tl.sum(q * k, 0) * scale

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
        cache.scale, heads // key.shape[1], size, MAX_SLICES, triton.next_power_of_2(size),
        num_warps=2,
    )  # fmt: skip


masked_attention = dispatch(masked_attention_triton, masked_attention_torch)
