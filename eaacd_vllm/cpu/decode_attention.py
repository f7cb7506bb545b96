"""Attention for requests with few new tokens, read straight from the cache.

PyTorch would copy each request's keys and values out of their blocks, and then spend longer on
setting up its kernel than on the sums.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_kernels.paged import PagedKV
from eaacd_vllm.cpu.compiled import compiled, in_parts

_KEYS_PER_THREAD = 2**14  # over all heads; with fewer, waking a thread costs more than it saves
_NOTHING_HIDDEN, _NOTHING_FRESH = torch.empty(0, 0, dtype=torch.bool), torch.empty(2, 0, 0, 0)


@compiled
def _widen(stored: np.uint16 | np.float32) -> np.float32:
    if isinstance(stored, np.float32):  # decided when compiling
        return stored
    return np.uint32(np.uint32(stored) << 16).view(np.float32)


@compiled
def _attend(
    queries: NDArray,  # [tokens, heads, D], float32 and scaled; each is replaced by its result
    keys: NDArray,  # [blocks, kv heads, block size, D], float32 or the bits of bfloat16
    values: NDArray,
    table: NDArray,  # [requests, blocks]
    requests: NDArray,  # [decoding requests, 4]: row of `table`, token, first key, end of keys
    sinks: NDArray,  # [heads], −∞ where there is none
    hidden: NDArray,  # [tokens, positions], or no rows
    fresh: NDArray,  # [2, tokens, kv heads, D] in float32: one more key and value; or no tokens
    part: int,
    parts: int,
) -> None:
    _, heads, size = queries.shape
    _, kv_heads, block_size, _ = keys.shape
    for job in range(part, len(requests) * heads, parts):
        row, token, first, end = requests[job // heads]
        query, kv_head = queries[token, job % heads], job % heads * kv_heads // heads
        scores, top = np.empty(end, np.float32), sinks[job % heads]
        mask, own = hidden[token] if len(hidden) else np.zeros(end, np.bool_), np.float32(-np.inf)
        if fresh.shape[1]:
            own = (query * fresh[0, token, kv_head]).sum()
            top = max(top, own)
        starts = range(first - first % block_size, end, block_size)
        for start in starts:
            block = np.ascontiguousarray(keys[table[row, start // block_size], kv_head])  # a view
            for position in range(max(first, start), min(end, start + block_size)):
                if mask[position]:
                    continue
                key, score = block[position - start], np.float32(0)
                for i in range(size):
                    score += query[i] * _widen(key[i])
                scores[position], top = score, max(top, score)
        query[:], total = 0, np.exp(sinks[job % heads] - top)
        if fresh.shape[1]:
            query += np.exp(own - top) * fresh[1, token, kv_head]
            total += np.exp(own - top)
        for start in starts:
            block = np.ascontiguousarray(values[table[row, start // block_size], kv_head])
            for position in range(max(first, start), min(end, start + block_size)):
                if mask[position]:
                    continue
                value, weight = block[position - start], np.exp(scores[position] - top)
                total += weight
                for i in range(size):
                    query[i] += weight * _widen(value[i])
        for i in range(size):
            query[i] /= total


def decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    table: Tensor,
    requests: Sequence[tuple[int, ...]],
    scale: float,
    sinks: Tensor | None,
    hidden: Tensor = _NOTHING_HIDDEN,
    fresh: Tensor = _NOTHING_FRESH,
) -> Tensor:
    """[tokens, heads, D] in float32, of which only the tokens of `requests` mean anything."""
    out = (query.float() * scale).contiguous()
    stored = torch.uint16 if key_cache.dtype == torch.bfloat16 else torch.float32
    caches = (cache.view(stored).numpy() for cache in (key_cache, value_cache))
    sinks = out.new_full([query.shape[1]], -torch.inf) if sinks is None else sinks.detach().float()
    arrays = out.numpy(), *caches, table.contiguous().numpy(), np.array(requests), sinks.numpy()
    keys = query.shape[1] * sum(end - first for *_, first, end in requests)
    parts = min(torch.get_num_threads(), 1 + keys // _KEYS_PER_THREAD)
    in_parts(_attend, parts, *arrays, hidden.contiguous().numpy(), fresh.numpy())
    return out


def shadow_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedKV,
    requests: Tensor,
    positions: Tensor,
    mask: Tensor | None,
    out: Tensor,
) -> None:
    """The kernels' `masked_attention`, for keys and values of one size."""
    pairs = enumerate(zip(requests.tolist(), positions.tolist(), strict=True))
    rows = [(row, token, max(0, at - cache.window + 1), at) for token, (row, at) in pairs]
    shadow = _NOTHING_HIDDEN if mask is None else mask, torch.stack([key, value]).float()
    paged = cache.keys, cache.values, cache.table
    out.copy_(decode_attention(query, *paged, rows, cache.scale, cache.sinks, *shadow))
