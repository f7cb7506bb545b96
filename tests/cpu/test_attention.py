"""The CPU platform's paged attention, against the same in float64."""

import math

import numpy as np
import pytest
import torch

from eaacd_kernels import dense
from eaacd_kernels.masked_attention import masked_attention_torch
from eaacd_kernels.paged import PagedKV
from eaacd_vllm.cpu.attention_ops import cpu_attention_with_kv_cache
from eaacd_vllm.cpu.decode_attention import shadow_attention

SCALE = 0.4
SINKS = torch.arange(-2.0, 10, 2)
each_dtype = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]
)


@each_dtype
@pytest.mark.parametrize(("kv_heads", "size", "block_size"), [(6, 96, 16), (2, 20, 5)])
@pytest.mark.parametrize(("window", "sinks"), [(-1, None), (1, None), (21, None), (21, SINKS)])
@pytest.mark.parametrize(
    "requests",  # each one's new tokens and length
    [[(1, 1)], [(1, 80), (7, 40), (1, 33), (3, 3)], [(1, 3000), (1, 17)]],
    ids=["first token", "mixed", "long"],
)
def test_attention(dtype, tolerance, kv_heads, size, block_size, window, sinks, requests):
    torch.manual_seed(0)
    new, lengths = zip(*requests, strict=True)
    starts, blocks = np.cumsum([0, *new]).tolist(), math.ceil(max(lengths) / block_size)
    table = torch.randperm(len(requests) * blocks, dtype=torch.int32).view(-1, blocks)
    # As in vLLM, keys and values share their blocks. A slot that must not be read holds NaN.
    cache = torch.full((table.numel(), kv_heads, 2, block_size, size), math.nan, dtype=dtype)
    query = torch.randn(starts[-1], 12, size).to(dtype)[:, :6]

    exact = []
    for row, (count, length) in enumerate(requests):
        pairs = torch.randn(length, kv_heads, 2, size).to(dtype)
        distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (window if window > 0 else length))
        at = seen.any(0).nonzero()[:, 0]
        cache[table[row, at // block_size], :, :, at % block_size] = pairs[at]
        keys, values = pairs.double().repeat_interleave(6 // kv_heads, 1).unbind(2)
        scores = torch.einsum("thd,shd->hts", query[starts[row] :][:count].double(), keys) * SCALE
        odds = scores.exp() * seen
        total = odds.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        exact.append(torch.einsum("hts,shd->thd", odds / total, values))

    out, asked = torch.empty(query.shape, dtype=dtype), query.clone()
    cpu_attention_with_kv_cache(
        *(query, *cache.unbind(2), out, torch.tensor(starts), torch.tensor(lengths), SCALE, True),
        *(None, window, table, 0, torch.empty(0), sinks, None, 1, 1, "auto"),
    )
    torch.testing.assert_close(out.double(), torch.cat(exact), atol=tolerance, rtol=tolerance)
    assert torch.equal(query, asked)


@each_dtype
@pytest.mark.parametrize(("window", "sinks"), [(10**6, None), (1, None), (21, SINKS)])
@pytest.mark.parametrize("hidden_share", [None, 0.5, 1])
def test_the_shadow_matches_its_twin(dtype, tolerance, window, sinks, hidden_share):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 24, 2, 5, 20).to(dtype)
    cache = PagedKV(keys, values, torch.randperm(24).int().view(2, 12), SCALE, window, sinks)
    query, key, value = torch.randn(4, 10, 20).to(dtype).split([6, 2, 2], 1)
    rows = torch.tensor([1, 0, 0, 1]), torch.tensor([59, 0, 17, 30])
    mask = hidden_share and torch.rand(4, 64) < hidden_share
    ours, twins = torch.empty(2, *query.shape, dtype=query.dtype)
    shadow_attention(query, key, value, cache, *rows, mask, ours)
    masked_attention_torch(query, key, value, cache, *rows, mask, twins)
    torch.testing.assert_close(ours, twins, atol=tolerance, rtol=tolerance)


def test_many_scores_are_taken_a_few_rows_at_a_time(monkeypatch):
    torch.manual_seed(0)
    query, keys, visible = torch.randn(7, 6, 8), torch.randn(2, 9, 8), torch.rand(7, 9) < 0.5
    arguments = query, keys, keys[..., :5], visible, SCALE, SINKS
    whole = dense.dense_attention(*arguments)
    monkeypatch.setattr(dense, "_MOST_SCORES", 3 * 6 * 9)
    torch.testing.assert_close(dense.dense_attention(*arguments), whole)
