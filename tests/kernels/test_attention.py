import pytest
import torch

from eaacd_kernels import PagedKV
from eaacd_kernels.attention_weights import attention_weights_torch, attention_weights_triton
from eaacd_kernels.masked_attention import masked_attention_torch, masked_attention_triton

LENGTH, BLOCK = 160, 16


class Case:
    """Scattered pages, with NaN in every slot that no row may read."""

    def __init__(self, heads, kv_heads, size, window, dtype):
        self.requests, self.positions = torch.tensor([1, 0, 0, 2]), torch.tensor([149, 70, 71, 0])
        self.query = torch.randn(4, heads + 1, size).to(dtype)[:, :heads]  # a strided view
        self.dense = torch.randn(2, 3, LENGTH, kv_heads, size).to(dtype)
        # Heads inside slots, as FlashAttention's layout has them.
        storage = torch.full((3 * LENGTH // BLOCK, BLOCK, kv_heads, 2 * size), torch.nan).to(dtype)
        table = torch.randperm(len(storage)).int().view(3, -1)
        self.cache = PagedKV(*storage.transpose(1, 2).chunk(2, 3), table, 0.3, window)
        distance = self.positions[:, None] - torch.arange(LENGTH)
        self.visible = (distance >= 0) & (distance < window)
        for request, visible in zip(self.requests, self.visible, strict=True):
            index = self.cache.locate(request, visible.nonzero()[:, 0])
            self.cache.keys[index], self.cache.values[index] = self.dense[:, request, visible]

    def attend(self, keys, values, visible):
        """Weights [R, H, L] and outputs [R, H, S] from dense [R, L, G, S] keys and values."""
        group = self.query.shape[1] // keys.shape[2]
        keys, values = (x.double().repeat_interleave(group, 2) for x in (keys, values))
        scores = torch.einsum("rhs,rlhs->rhl", self.query.double(), keys) * self.cache.scale
        weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        return weights, torch.einsum("rhl,rlhs->rhs", weights, values)


@pytest.fixture(params=[(6, 2, 24, 2**30), (2, 2, 32, 37)], ids=["grouped", "sliding"])
def case(request, dtype):
    return Case(*request.param, dtype)


@pytest.mark.parametrize("attention_weights", [attention_weights_triton, attention_weights_torch])
def test_attention_weights(attention_weights, case, close):
    expected, _ = case.attend(*case.dense[:, case.requests], case.visible)
    weights = attention_weights(case.query, case.cache, case.requests, case.positions, LENGTH)
    close(weights * 50, expected.mean(1) * 50)


@pytest.mark.parametrize("masked_attention", [masked_attention_triton, masked_attention_torch])
@pytest.mark.parametrize("masked_share", [None, 0.3, 1.0])
def test_masked_attention(masked_attention, masked_share, case, dtype, close):
    own = case.positions[:, None] == torch.arange(LENGTH)
    mask = masked_share and (torch.rand(4, LENGTH) < masked_share) & ~own
    keys, values = case.dense[:, case.requests]
    keys[own], values[own] = key, value = torch.randn(2, 4, *keys.shape[2:]).to(dtype)
    _, expected = case.attend(keys, values, case.visible if mask is None else case.visible & ~mask)

    out = torch.empty(case.query.shape, dtype=dtype)
    masked_attention(case.query, key, value, case.cache, case.requests, case.positions, mask, out)
    close(out, expected)
