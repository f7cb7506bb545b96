"""Attention for requests with few new tokens, read straight from the cache.

PyTorch would copy each request's keys and values out of their blocks, and then spend longer on
setting up its kernel than on the sums.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_kernels import PagedKV, masked_attention
from eaacd_vllm.cpu.registry import as_array

READABLE = torch.float32, torch.bfloat16  # of a cache
_NOTHING_HIDDEN, _NOTHING_FRESH = np.empty((0, 0), np.bool_), np.empty((2, 0, 0, 0), np.float32)


@numba.njit
def _widen(stored: np.uint16 | np.float32) -> np.float32:
    if isinstance(stored, np.float32):  # decided when compiling
        return stored
    return np.uint32(np.uint32(stored) << 16).view(np.float32)


@numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")
def _attend_one(
    job: int,
    queries: NDArray,  # [tokens, heads, D], float32 and scaled; each is replaced by its result
    keys: NDArray,  # [blocks, kv heads, block size, D], float32 or the bits of bfloat16
    values: NDArray,
    table: NDArray,  # [requests, blocks]
    requests: NDArray,  # [decoding requests, 4]: row of `table`, token, first key, end of keys
    sinks: NDArray,  # [heads], −∞ where there is none
    hidden: NDArray,  # [tokens, positions], or no rows
    fresh: NDArray,  # [2, tokens, kv heads, D] in float32: one more key and value; or no tokens
) -> None:
    _, heads, size = queries.shape
    _, kv_heads, block_size, _ = keys.shape
    head, request = divmod(job, len(requests))  # by head, so that threads share long requests
    row, token, first, end = requests[request]
    query, kv_head = queries[token, head], head * kv_heads // heads
    scores, own = np.full(end, -np.inf, np.float32), np.float32(-np.inf)
    if fresh.shape[1]:
        own = (query * fresh[0, token, kv_head]).sum()
    starts = range(first - first % block_size, end, block_size)
    for start in starts:
        block = np.ascontiguousarray(keys[table[row, start // block_size], kv_head])  # a view
        for position in range(max(first, start), min(end, start + block_size)):
            if not (len(hidden) and hidden[token, position]):
                score = np.float32(0)
                for i in range(size):
                    score += query[i] * _widen(block[position - start, i])
                scores[position] = score
    top = max(scores.max() if end else own, own, sinks[head])
    query[:], total = 0, np.exp(sinks[head] - top) + np.exp(own - top)
    if fresh.shape[1]:
        query += np.exp(own - top) * fresh[1, token, kv_head]
    for start in starts:
        block = np.ascontiguousarray(values[table[row, start // block_size], kv_head])
        for position in range(max(first, start), min(end, start + block_size)):
            weight = np.exp(scores[position] - top)
            total += weight
            for i in range(size):
                query[i] += weight * _widen(block[position - start, i])
    query /= total


@numba.njit(parallel=True, cache=True)
def _attend(jobs: int, arrays: tuple[NDArray, ...]) -> None:
    for job in numba.prange(jobs):
        _attend_one(np.intp(job), *arrays)


def decode_attention(
    query: Tensor,
    cache: PagedKV,
    requests: Sequence[tuple[int, ...]],
    hidden: NDArray = _NOTHING_HIDDEN,
    fresh: NDArray = _NOTHING_FRESH,
) -> Tensor:
    """[tokens, heads, D] in float32, of which only the tokens of `requests` mean anything."""
    out = np.multiply(query.float().numpy(), cache.scale, order="C")
    sinks = np.full(out.shape[1], -np.inf, np.float32)
    if cache.sinks is not None:
        sinks[:] = cache.sinks.tolist()
    paged = as_array(cache.keys), as_array(cache.values), np.ascontiguousarray(cache.table.numpy())
    _attend(len(sinks) * len(requests), (out, *paged, np.array(requests), sinks, hidden, fresh))
    return torch.from_numpy(out)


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
    """The kernels' `masked_attention`."""
    if cache.keys.dtype not in READABLE or key.shape != value.shape:
        return masked_attention(query, key, value, cache, requests, positions, mask, out)
    pairs = enumerate(zip(requests.tolist(), positions.tolist(), strict=True))
    rows = [(row, token, max(0, at - cache.window + 1), at) for token, (row, at) in pairs]
    hidden = _NOTHING_HIDDEN if mask is None else mask.contiguous().numpy()
    fresh = np.array([key.float().numpy(), value.float().numpy()])
    out.copy_(decode_attention(query, cache, rows, hidden, fresh))
