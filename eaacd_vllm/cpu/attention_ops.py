"""Attention. Caches stay [blocks, kv heads, block size, head size]; a latent one has no heads."""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_kernels import PagedKV, fp8
from eaacd_kernels.dense import dense_attention
from eaacd_vllm.cpu.decode_attention import READABLE, decode_attention
from eaacd_vllm.cpu.registry import as_array, op, spans

_FEW_TOKENS = 4  # new in a request; up to here, reading the cache for each beats copying it once


def _typed(cache: Tensor, kv_dtype: str) -> Tensor:
    """vLLM keeps an FP8 cache as bytes."""
    return cache.view(fp8.DTYPES[kv_dtype]) if kv_dtype in fp8.DTYPES else cache


@op
def get_scheduler_metadata(*_batch: Any) -> Tensor:
    """The compiled kernel's work plan; PyTorch needs none."""
    return torch.empty(0)


@op
def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    isa: str,
    key_scale: float,
    value_scale: float,
    kv_dtype: str,
) -> None:
    key_cache, value_cache = _typed(key_cache, kv_dtype), _typed(value_cache, kv_dtype)
    key = fp8.encode(key, key_cache.dtype, key_scale)
    value = fp8.encode(value, value_cache.dtype, value_scale)
    if key_cache.dtype != key.dtype:
        raise NotImplementedError(f"The CPU platform has no --kv-cache-dtype {kv_dtype}.")
    for cache, new in ((key_cache, key), (value_cache, value)):
        _store(as_array(cache), as_array(new), slots.numpy())


@numba.njit(cache=True, boundscheck=True)
def _store(cache: NDArray, new: NDArray, slots: NDArray) -> None:
    for token in np.flatnonzero(slots >= 0):
        block, offset = divmod(slots[token], cache.shape[2])
        for head, i in np.ndindex(new.shape[1:]):
            cache[block, head, offset, i] = new[token, head, i]


@op
def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    out: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    block_table: Tensor,
    soft_cap: float,
    metadata: Tensor,
    sinks: Tensor | None,
    dynamic_causal: Tensor | None,
    key_scale: float,
    value_scale: float,
    kv_dtype: str,
) -> None:
    if soft_cap or not causal or alibi is not None or dynamic_causal is not None:
        raise NotImplementedError("The CPU platform has causal and sliding-window attention only.")
    # Each request's row, its tokens in the batch, and the keys that they see. Blocks before a
    # window may have been freed.
    requests = [
        (row, start, end, max(0, length - (end - start) - window + 1) if window > 0 else 0, length)
        for row, (length, start, end) in enumerate(spans(seq_lens, query_start_loc))
    ]
    if key_cache.dtype in READABLE:
        decoding = [
            (row, token, max(0, stop - window) if window > 0 else 0, stop)
            for row, start, end, _, length in requests
            if end - start <= _FEW_TOKENS
            for token, stop in enumerate(range(length - (end - start) + 1, length + 1), start)
        ]
        if decoding:
            cache = PagedKV(key_cache, value_cache, block_table, scale, window, sinks)
            out.copy_(decode_attention(query, cache, decoding))
        requests = [request for request in requests if request[2] - request[1] > _FEW_TOKENS]

    block_size = key_cache.shape[2]
    for row, start, end, first_key, length in requests:
        width, first_query = window if window > 0 else length, length - (end - start)
        blocks = block_table[row, first_key // block_size : -(-length // block_size)]
        visible = slice(first_key % block_size, first_key % block_size + length - first_key)
        keys, values = (
            cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[:, visible]
            for cache in (key_cache, value_cache)
        )
        keys = fp8.decode(_typed(keys, kv_dtype), query.dtype, key_scale)
        values = fp8.decode(_typed(values, kv_dtype), query.dtype, value_scale)
        mask = None
        if end - start > 1:
            distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
            mask = (distance >= 0) & (distance < width)
        out[start:end] = dense_attention(query[start:end], keys, values, mask, scale, sinks)


@op
def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, seq_lens: Tensor
) -> None:
    """One token a request. The values are the first columns of the keys."""
    for row, length in enumerate(seq_lens.tolist()):
        blocks = block_table[row, : -(-length // cache.shape[1])]
        keys = cache.index_select(0, blocks).flatten(0, 1)[None, :length]
        values = keys[..., : out.shape[2]]
        out[row] = dense_attention(query[row, None], keys, values, None, scale, None)[0]
