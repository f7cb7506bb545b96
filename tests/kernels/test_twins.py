"""Every kernel against its PyTorch twin, on drawn shapes."""

import importlib
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from eaacd_kernels import PagedKV, Readout, Route
from eaacd_kernels.skip import MOST_RIVALS, Sampling, SkipBound

ROWS, EXPERTS, SIZES = st.integers(1, 4), st.integers(2, 20), st.integers(2, 150)
VOCABS = st.integers(2, 9000)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


def drawn(*strategies):
    quick = settings(
        max_examples=6,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )
    return lambda test: quick(given(*strategies)(test))


def twins(module, name):
    module = importlib.import_module(f"eaacd_kernels.{module}")
    return getattr(module, f"{name}_triton"), getattr(module, f"{name}_torch")


def assert_twins_agree(module, name, *args, tolerance=1e-4):
    kernel, twin = (tree_leaves(function(*args)) for function in twins(module, name))
    torch.testing.assert_close(kernel, twin, atol=tolerance, rtol=tolerance)


@drawn(ROWS, st.integers(1, 5000), st.integers(1, 6000))
def test_heavy_positions(rows, length, window):
    positions = torch.randint(length, (rows,)).int()
    distance = positions[:, None] - torch.arange(length)
    weights = torch.rand(rows, length).where((distance >= 0) & (distance < window), torch.nan)
    threshold = torch.tensor([-1, 0.5, -1, 0])[:rows]
    args = (weights, positions, window, 2 * torch.rand(rows), threshold)
    assert_twins_agree("mask", "heavy_positions", *args)


@drawn(ROWS, EXPERTS, SIZES, DTYPES, st.booleans())
def test_expert_states(rows, experts, size, dtype, has_shared):
    logits = torch.randn(rows, experts).to(dtype)
    weights, chosen = logits.float().softmax(-1).topk(experts // 2)
    outputs, (shared, residual) = torch.randn(rows, experts, size), torch.randn(2, rows, size)
    assert_twins_agree(
        "states", "expert_states",
        outputs.to(dtype), shared.to(dtype) if has_shared else None, residual.to(dtype),
        Route(logits, weights, chosen.int()), Readout(4, 0.22, torch.randn(size).to(dtype), 1e-6),
    )  # fmt: skip


@drawn(ROWS, EXPERTS, st.integers(2, 700), DTYPES)
def test_geometry(rows, experts, size, dtype):
    args = (torch.randn(rows, 1, size), torch.randn(rows, experts, size).to(dtype) / 4, 3.0)
    assert_twins_agree("geometry", "geometry", *args, tolerance=1e-5)
    _, distance = twins("geometry", "geometry")[0](*args)
    assert torch.equal(distance, distance.mT)


@drawn(ROWS, EXPERTS, st.integers(2, 300), st.integers(2, 6), st.sampled_from([0, 1]))
def test_mix_experts(rows, experts, size, width, gate_scale):
    assert_twins_agree(
        "mix", "mix_experts",
        torch.randn(rows, size).bfloat16(), *torch.randn(2, rows, experts, size),
        torch.randint(-1, width, (rows, experts)).int(), torch.rand(rows, experts) * gate_scale,
        torch.randint(2, (rows,)).float(), width,
    )  # fmt: skip


@drawn(ROWS, EXPERTS, st.booleans())
def test_cluster_and_reliability(rows, experts, has_entropies):
    distance = torch.rand(rows, experts, experts)
    present = (torch.rand(rows, experts) < 0.7) | (torch.arange(experts) < 2)
    args = (distance + distance.mT, present, torch.randint(2, 5, (rows,)).float())
    assert_twins_agree("cluster", "cluster", *args)

    leader = twins("cluster", "cluster")[1](*args)
    norm, entropy, gates = torch.rand(3, rows, experts)
    terms = torch.tensor([[0.0, 0], [1, 1], [1, 0], [0, 1]])[:rows]
    args = (leader, norm, entropy if has_entropies else None, terms, 1000, gates.round(decimals=1))
    assert_twins_agree("reliability", "reliability", *args)


@drawn(ROWS, EXPERTS, st.integers(2, 70), st.integers(2, 400))
def test_expert_entropy(rows, experts, size, vocab):
    args = (torch.randn(rows, experts, size), torch.randn(vocab, size) / 4, torch.rand(rows) < 0.7)
    assert_twins_agree("entropy", "expert_entropy", *args)


@drawn(ROWS, st.integers(1, 4), VOCABS, DTYPES)
def test_contrast(rows, lows, vocab, dtype):
    projected = torch.randn(rows, 3 + lows, vocab).to(dtype)
    groups, min_lambda = torch.randint(1, lows + 1, (rows,)).int(), torch.tensor([0, 1, 0.1, 1])
    args = (projected, groups, min_lambda[:rows], torch.zeros(rows))
    assert_twins_agree("contrast", "contrast", *args, tolerance=1e-3)
    args = (4 * projected, groups, min_lambda[:rows], torch.tensor([1.0, 1, 0, 0])[:rows])
    assert_twins_agree("contrast", "contrast", *args, tolerance=1e-2)


@drawn(VOCABS, DTYPES)
@example(9000, torch.bfloat16)
def test_skippable(vocab, dtype):
    logits = torch.randn(8, vocab)
    logits[torch.arange(8), torch.randint(vocab, (8,))] += torch.arange(8) * 5
    logits[5, 0], logits[6, :2] = torch.nan, 50  # neither may skip
    places = torch.tensor([7, 7, 0, 1, 2, 3, 4, 5, 6, 3]).int()
    exact, below = torch.ones(10), torch.zeros(10)
    exact[[1, 9]], below[9] = 0, 0.5
    fixed = 0.3 * (places == 4)
    args = (
        logits.to(dtype),
        places,
        exact,
        below,
        fixed,
        SkipBound(20 * torch.rand(vocab), None, exact),
    )
    assert_twins_agree("skip", "skippable", *args)
    skips = twins("skip", "skippable")[0](*args) >= 0
    assert skips[[0, 9]].all()
    assert not skips[[1, 7, 8]].any()


@drawn(VOCABS, DTYPES, st.booleans())
@example(9000, torch.bfloat16, True)
def test_skippable_samples(vocab, dtype, has_head):
    """A rival's noise blocks the skip once, times the temperature, it makes up its gap."""
    top, rival = torch.randperm(vocab)[:2].tolist()
    logits, noise = torch.randn(1, vocab) - 30, torch.rand(5, vocab)
    logits[0, top], logits[0, rival] = 0, -12
    noise[:, rival] = torch.tensor([0, 15, 15, 15, -99])
    noise[3, top] = 14
    sampling = Sampling(noise, torch.tensor([1, 1, 0.5, 1, 1]), torch.tensor([1.0, 1, 0, 1, 0]))
    head = torch.randn(vocab, 8).to(dtype) if has_head else None
    reach = SkipBound(torch.full((vocab,), 9.0), head, torch.ones(8))
    ones = torch.ones(5)
    args = (logits.to(dtype), torch.zeros(5).int(), ones, 0 * ones, 0 * ones, reach, sampling)
    assert_twins_agree("skip", "skippable", *args)
    skips = twins("skip", "skippable")[0](*args) >= 0
    assert skips.tolist() == [True, False, True, True, True]


@drawn(VOCABS, DTYPES)
@example(9000, torch.bfloat16)
def test_token_scores(vocab, dtype):
    logits = (4 * torch.randn(5, vocab)).to(dtype)
    logits[3, :-1] = -torch.inf  # as a cut-off leaves them
    tokens = torch.stack([logits[4].argmax(), torch.tensor(vocab - 1), logits[0].argmin()])
    args = (logits, torch.tensor([4, 3, 0]).int(), tokens)
    assert_twins_agree("scores", "token_scores", *args)
    scores = twins("scores", "token_scores")[0](*args)
    assert scores[:, 2].tolist() == [0, 0, 1]
    assert scores[1, :2].tolist() == [0, 0]


@drawn(st.integers(2, 600), st.integers(20, MOST_RIVALS - 1), DTYPES)
@example(300, MOST_RIVALS - 1, torch.bfloat16)
def test_skippable_measures_the_rivals_themselves(size, rivals, dtype):
    """Tokens too close for n_v pass if their rows of the head are near, and they are few."""
    vocab, rows = 9000, torch.arange(4)
    top, far, *near = torch.randperm(vocab)[: MOST_RIVALS + 3].tolist()
    weight = torch.randn(size) + 1e-3 * torch.randn(vocab, size)
    weight[far] += 1e6
    logits = torch.full((4, vocab), -1e4)
    logits[:, top], logits[:, near[:rivals]] = 0, -12
    logits[1, far], logits[2, near] = -12, -12
    reach = SkipBound(torch.full((vocab,), 1e5 / 2), weight.to(dtype), torch.rand(size) + 0.5)
    args = (logits.to(dtype), rows.int(), (rows != 3).float(), *torch.zeros(2, 4), reach)
    assert_twins_agree("skip", "skippable", *args)
    assert (twins("skip", "skippable")[0](*args) >= 0).tolist() == [True, False, False, False]


@drawn(ROWS, VOCABS, st.none() | st.integers(0, 9000))
@example(2, 9000, 9000)
def test_tally(rows, vocab, length):
    plain = torch.randn(rows, 2, vocab).bfloat16()[:, 0]
    logits = plain + torch.randn(rows, vocab) * (torch.arange(rows) % 2)[:, None]
    uncertainty = torch.tensor([0.3, torch.nan, 0, 1])[:rows]
    decision = None, None
    if length is not None:
        decision = (torch.rand(rows, length + 3) < 0.01)[:, :length], torch.rand(rows) < 0.5
    assert_twins_agree("tally", "tally", logits, plain, uncertainty, *decision)


def paged(lengths, kv_heads, size, window):
    blocks = -(-max(lengths) // 16)
    storage = torch.randn(3 * blocks, kv_heads, 16, 2 * size)
    table = torch.randperm(len(storage)).int().view(3, -1)
    positions = torch.tensor(lengths).int() - 1
    requests = torch.arange(len(lengths)).int() % 3
    return PagedKV(*storage.chunk(2, 3), table, 0.3, window), requests, positions


def assert_attention_agrees(lengths, group, kv_heads, size, window):
    where = paged(lengths, kv_heads, size, window)
    query = torch.randn(len(lengths), group * kv_heads, size)
    distance = where[2][:, None] - torch.arange(max(lengths))
    weights = (
        function(query, *where, max(lengths))[(distance >= 0) & (distance < window)]
        for function in twins("attention_weights", "attention_weights")
    )
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-4)

    key, value = torch.randn(2, len(lengths), kv_heads, size)
    mask, outs = torch.rand(len(lengths), max(lengths)) < 0.2, torch.empty(2, *query.shape)
    for function, out in zip(twins("masked_attention", "masked_attention"), outs, strict=True):
        function(query, key, value, *where, mask, out)
    torch.testing.assert_close(*outs, atol=1e-4, rtol=1e-4)


@drawn(
    st.lists(st.integers(1, 400), min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(4, 40),
    st.integers(1, 500),
)
@example([2200, 3], 1, 1, 8, 2**30)  # more tiles than a row may have slices
def test_attention(lengths, group, kv_heads, size, window):
    with patch("eaacd_kernels.slices._PROGRAMS", 256):  # a GPU's
        assert_attention_agrees(lengths, group, kv_heads, size, window)


@pytest.fixture
def few_programs(monkeypatch):
    monkeypatch.setattr("eaacd_kernels.slices._BLOCK_ROWS", 4)
    monkeypatch.setattr("eaacd_kernels.slices._PROGRAMS", 1)


def test_attention_with_more_rows_than_share_programs(few_programs):
    assert_attention_agrees([5, 130, 1, 70, 9, 200], 1, 1, 8, 2**30)


def test_a_long_context_gets_the_spare_programs(few_programs):
    from eaacd_kernels.slices import attend

    where = paged([10, 2000, 10, 10], 1, 8, 2**30)
    slices = attend(torch.randn(4, 1, 8), *where, None, scores_only=True)
    assert slices.spans[:, 1].tolist() == [1, 4, 1, 1]
