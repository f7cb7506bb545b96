"""Both attention kernels and their twins, against float64 on keys that are in no pages."""

import pytest
import torch

from eaacd_kernels import PagedKV
from eaacd_kernels.attention_weights import attention_weights_torch, attention_weights_triton
from eaacd_kernels.masked_attention import masked_attention_torch, masked_attention_triton

LENGTH, BLOCK = 160, 16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CASES = {
    "grouped": {"heads": 6, "kv_heads": 2, "size": 24},
    "sliding": {"heads": 2, "kv_heads": 2, "size": 32, "window": 37},
    "sinks": {"heads": 4, "kv_heads": 2, "size": 16, "window": 100, "sinks": True},
    "latent": {"heads": 18, "kv_heads": 1, "size": 512, "rest": 64},  # two tiles of heads
    "e4m3": {"heads": 2, "kv_heads": 1, "size": 24, "stored": E4M3, "scales": (0.7, 0.02)},
    "latent-e5m2": {"heads": 2, "kv_heads": 1, "size": 20, "rest": 6, "stored": E5M2},
}
each_masked_attention = pytest.mark.parametrize(
    "masked_attention", [masked_attention_triton, masked_attention_torch]
)


class Case:
    """Scattered pages, with NaN in every slot that no row may read."""

    def __init__(
        self, dtype, heads, kv_heads, size, rest=0, window=2**30, sinks=False, stored=None,
        scales=(0.3, 0.3),
    ):  # fmt: skip
        self.dtype, self.size, self.rest = dtype, size, rest
        self.stored, self.scales = stored or dtype, scales if stored else (1.0, 1.0)
        self.requests, self.positions = torch.tensor([1, 0, 0, 2]), torch.tensor([149, 70, 71, 0])
        self.query = torch.randn(4, heads + 1, size + rest).to(dtype)[:, :heads]  # a strided view
        self.dense = self.store(*self.draw(3, LENGTH, kv_heads))

        # Heads inside slots, as FlashAttention's layout has them.
        shape = 3 * LENGTH // BLOCK, BLOCK, kv_heads, size + (rest or size)
        storage = torch.full(shape, torch.nan).to(self.stored).transpose(1, 2)
        pair = (storage, storage[..., :size]) if rest else storage.chunk(2, 3)
        table = torch.randperm(len(storage)).int().view(3, -1)
        sinks = torch.linspace(-1, 6, heads).to(dtype) if sinks else None
        self.cache = PagedKV(*pair, table, 1.5 / size**0.5, window, sinks, *self.scales)
        distance = self.positions[:, None] - torch.arange(LENGTH)
        self.visible = (distance >= 0) & (distance < window)
        for request, visible in zip(self.requests, self.visible, strict=True):
            index = self.cache.locate(request, visible.nonzero()[:, 0])
            for cache, dense in zip(pair, self.dense, strict=True):
                cache[index] = dense[request, visible]

    def draw(self, *shape):
        key = torch.randn(*shape, self.size + self.rest).to(self.dtype)
        return key, key[..., : self.size] if self.rest else torch.randn_like(key)

    def store(self, *pair):
        return [(x.float() / s).to(self.stored) for x, s in zip(pair, self.scales, strict=True)]

    def attend(self, visible, fresh=None):
        """Weights [R, H, L] and outputs [R, H, S]. `fresh` replaces each row's own position."""
        keys, values = (x.double()[self.requests] for x in self.dense)
        if fresh:
            own = torch.arange(4), self.positions
            keys[own], values[own] = (x.double() for x in self.store(*fresh))
        query = self.query.double().unflatten(1, (keys.shape[2], -1))
        scores = torch.einsum("rghs,rlgs->rghl", query, keys * self.scales[0]) * self.cache.scale
        odds = scores.exp() * visible[:, None, None]
        sinks = 0 if self.cache.sinks is None else self.cache.sinks.double().exp()
        weights = odds / (odds.sum(-1).flatten(1) + sinks).view(*odds.shape[:3], 1)
        outputs = torch.einsum("rghl,rlgs->rghs", weights, values * self.scales[1])
        return weights.flatten(1, 2), outputs.flatten(1, 2)


@pytest.fixture(params=CASES)
def case(request, dtype):
    return Case(dtype, **CASES[request.param])


@pytest.mark.parametrize("attention_weights", [attention_weights_triton, attention_weights_torch])
def test_attention_weights(attention_weights, case, close):
    expected, _ = case.attend(case.visible)
    weights = attention_weights(case.query, case.cache, case.requests, case.positions, LENGTH)
    close(weights.where(case.visible, 0) * 50, expected.mean(1) * 50)


@each_masked_attention
@pytest.mark.parametrize("masked_share", [None, 0.3, 1.0])
def test_masked_attention(masked_attention, masked_share, case, dtype, close):
    own = case.positions[:, None] == torch.arange(LENGTH)
    mask = masked_share and (torch.rand(4, LENGTH) < masked_share) & ~own
    fresh = case.draw(4, case.cache.keys.shape[1])
    _, expected = case.attend(case.visible if mask is None else case.visible & ~mask, fresh)

    out = torch.empty(expected.shape, dtype=dtype)
    masked_attention(case.query, *fresh, case.cache, case.requests, case.positions, mask, out)
    close(out, expected)


@each_masked_attention
@pytest.mark.parametrize("stored", [E4M3, E5M2])
def test_every_fp8_number_is_read_and_rounded_exactly(masked_attention, stored):
    """One row sees only the cached value, and the others only their fresh one."""
    numbers = torch.arange(256).byte().view(stored).float().nan_to_num(0, 0, 0).sort().values
    ties = (numbers + numbers.roll(1)) / 2
    fresh = torch.stack([numbers, ties, ties * 1.0001, ties * 0.9999, numbers * 3])
    cached = torch.stack([torch.ones(256), numbers]).to(stored)[:, None, None, None]
    cache = PagedKV(*cached, torch.zeros(1, 2).int(), 1.0, 2**30)

    query, out, positions = torch.ones(5, 1, 256), torch.empty(5, 1, 256), torch.eye(5)[0].int()
    masked_attention(query, -query, fresh[:, None], cache, positions * 0, positions, None, out)
    assert torch.equal(out[:, 0], fresh.clamp(numbers[0], numbers[-1]).to(stored).float())


def test_values_of_another_size_must_be_part_of_the_keys():
    case = Case(torch.float32, **CASES["latent-e5m2"])
    cache = case.cache._replace(values=case.cache.values.clone())
    with pytest.raises(ValueError, match="the keys' first columns"):
        attention_weights_triton(case.query, cache, case.requests, case.positions, LENGTH)
