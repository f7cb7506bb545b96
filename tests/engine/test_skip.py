"""Rows that take the plain logits, on a model so sure of itself that many are certain."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from tests.support import toy
from tests.support.checkpoints import EOS, VOCAB, build_checkpoint
from tests.support.compare import SAMPLED, assert_steps_match, generated_logprobs, random_prompt
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.server import serve
from tests.support.skipping import assert_skipping_changes_no_sample
from tests.support.toy.reference import assert_gauge_is_streamed, assert_toy_is_served

pytestmark = pytest.mark.slow

PROMPTS = [random_prompt(seed, 6 + seed) for seed in range(6)]
TOKENS = 24
OFF = {"eaacd_skip": "off"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_checkpoint("granite", tmp_path_factory.mktemp("sure"), logits_scaling=0.15)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    env = plugged(tmp_path_factory.mktemp("plugins"), toy.ENTRY_POINTS) | {"OMP_NUM_THREADS": "1"}
    flags = ("--decoding", "eaacd,cad,toy", "--dtype", "float32", "--kv-cache-memory-bytes", 2**24)
    with serve(model, *flags, "--decoding-config", '{"observers": ["gauge"]}', env=env) as running:
        yield running


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


def counted(server, *arguments, method="eaacd", **body):
    """The choices, and what they added to each counter."""
    names = ("tokens", "skipped_tokens", "changed_tokens", "lambda", "shadow_tokens")

    def read():
        return [server.metric(f"eaacd_{name}_total", method=method) for name in names]

    before, choices = read(), server.complete(*arguments, **{"max_tokens": TOKENS} | body)
    return choices, {name: new - old for name, new, old in zip(names, read(), before, strict=True)}


@pytest.mark.parametrize(
    "options", [{"eaacd_beta": 1.5}, {"eaacd_gates": "raw", "plausibility": 0.01}], ids=str
)
def test_skipping_changes_no_token_and_no_other_counter(server, options):
    skipping, fewer = counted(server, PROMPTS, options)
    full, counts = counted(server, PROMPTS, options | OFF)
    assert [c["token_ids"] for c in skipping] == [c["token_ids"] for c in full]
    assert counts["skipped_tokens"] == 0 and counts["changed_tokens"] > 0
    assert 0.2 < fewer["skipped_tokens"] / fewer["tokens"] < 0.9
    assert fewer["shadow_tokens"] < counts["shadow_tokens"]
    for name in ("tokens", "changed_tokens", "lambda"):
        assert fewer[name] == pytest.approx(counts[name], rel=1e-3)


def test_skipping_changes_no_seeded_sample(server):
    assert_skipping_changes_no_sample(server, PROMPTS[:3], TOKENS, examples=12)


def test_unseeded_samples_have_the_methods_distribution(server, reference):
    """On a row where some draws skip and others do not, so that both must share their noise."""
    samples, temperature = 3000, 2
    steps = reference.steps(tokens := random_prompt(1, 60), SAMPLED)
    chances = np.array([softmax(step.logits / temperature) for step in steps])
    fit = [s.uncertainty < 0.01 and p.max() < 0.97 for s, p in zip(steps, chances, strict=True)]
    row = fit.index(True)
    choices, counts = counted(
        server, tokens[: row + 1], n=samples, max_tokens=1, temperature=temperature
    )
    assert 0.05 < counts["skipped_tokens"] / samples < 0.97
    seen = np.bincount([choice["token_ids"][0] for choice in choices], minlength=VOCAB)
    common = chances[row] * samples > 5
    observed, expected = (np.append(x[common], x[~common].sum()) for x in (seen, chances[row]))
    assert chisquare(observed, expected * samples).pvalue > 1e-6


def test_skipping_changes_no_token_of_cad(server):
    options = {"decoding": "cad", "passage_tokens": [1, 5], "cad_alpha": 0.2}
    skipping, fewer = counted(server, PROMPTS, options | {"cad_skip": "on"}, method="cad")
    full, counts = counted(server, PROMPTS, options, method="cad")
    assert [c["token_ids"] for c in skipping] == [c["token_ids"] for c in full]
    assert counts["skipped_tokens"] == 0 and counts["changed_tokens"] > 0
    assert fewer["shadow_tokens"] == fewer["tokens"] - fewer["skipped_tokens"] < fewer["tokens"]


@pytest.mark.parametrize(
    "body",
    [
        {"temperature": 0.7, "logprobs": 0},
        {"logprobs": 0},
        {"logprobs": 1, "logprob_token_ids": [3]},
        {"route": "/v1/decoding/explain"},
        {"structured_outputs": {"regex": "[a-z]+"}},
        {"logit_bias": {EOS: -1}},
        {"presence_penalty": 0.1},
        {"repetition_penalty": 1.05},
        {"allowed_token_ids": list(range(200))},
        {"bad_words": ["a"]},
        {"min_tokens": 3},
    ],
    ids=lambda body: ",".join(body),
)
def test_no_exact_skip_where_more_than_the_top_token_counts(server, body):
    _, counts = counted(server, PROMPTS[:2], **body | {"max_tokens": 8})
    assert (counts["tokens"], counts["skipped_tokens"]) == (16, 0)


def test_prompt_scores_are_never_skipped(server):
    (skipping,), counts = counted(server, PROMPTS[5], prompt_logprobs=1)
    (full,) = server.complete(PROMPTS[5], OFF, prompt_logprobs=1)
    assert counts["skipped_tokens"] > 0
    assert skipping["prompt_logprobs"] == full["prompt_logprobs"]


@pytest.mark.parametrize(("more", "skips"), [({}, True), ({"plausibility": 1e-3}, False)], ids=str)
def test_min_lambda_gives_plain_logits_below_it(server, reference, more, skips):
    options = {"eaacd_min_lambda": 0.05} | more
    choices, counts = counted(server, PROMPTS[:3], options, temperature=0.7, seed=1, logprobs=2)
    below = 0
    for prompt, choice in zip(PROMPTS, choices, strict=False):
        steps = reference.steps(
            prompt + choice["token_ids"][:-1], options | SAMPLED, len(prompt) - 1
        )
        assert_steps_match(generated_logprobs(choice), steps)
        below += sum(step.uncertainty < 0.05 for step in steps)
    assert 0 < below < counts["tokens"]
    assert counts["skipped_tokens"] == below * skips


def test_a_method_from_another_package(server, reference):
    for rank in (2, 4):  # the same prompt, whose cached blocks hold the other rank's weak keys
        assert_toy_is_served(server, reference, random_prompt(0, 40), weight=0.2, rank=rank)
    refused = server.post("/v1/completions", prompt="a", vllm_xargs={"toy_wieght": 1})
    assert refused.status_code == 400 and "did you mean toy_weight" in refused.text
    assert server.metric("eaacd_tokens_total", method="toy") == 4


def test_an_observer_from_another_package(server, reference):
    assert_gauge_is_streamed(server, reference, random_prompt(0, 9), max_tokens=8)
