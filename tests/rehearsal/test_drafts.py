"""Speculative decoding on the server of test_server.py: async scheduling, and replayed graphs."""

import json
import re

import numpy as np
import pytest
from scipy.special import softmax
from transformers import AutoTokenizer

from eaacd_vllm.observers.risk.model import RiskModel, features
from tests.rehearsal import drafter, replay
from tests.support.compare import (
    assert_steps_match,
    assert_trace_matches,
    generated_logprobs,
    label,
    random_prompt,
)
from tests.support.grounding import expected_score, probe_config
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.risk import AGREEMENT, risk_fields, risk_file
from tests.support.server import INTERPRETER, serve

pytestmark = pytest.mark.rehearsal

DRAFTS = 2
PROMPT = random_prompt(30, 5)
OPTIONS = {"eaacd_beta": 1.5}  # masks something in so short a prompt
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen-sure")


def drafting(model, folder, *flags):
    """A server whose drafter is vLLM's ngram one, unless a request scripts its drafts."""
    ngram = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_max": 1}
    plugins = replay.ENTRY_POINTS["vllm.general_plugins"] | drafter.ENTRY_POINTS
    return serve(
        model,
        *flags,
        *("--speculative-config", json.dumps(ngram), "--async-scheduling", "--dtype", "float32"),
        *("--max-model-len", 32, "--block-size", 8, "--kv-cache-memory-bytes", 2**22),
        *("--max-num-batched-tokens", 8, "--max-num-seqs", 2),
        env=INTERPRETER | plugged(folder, {"vllm.general_plugins": plugins}),
    )


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    config = {"max_groups": 3, "risk_model": risk_file(folder, model, "eaacd")}
    config |= probe_config(folder, model)
    flags = ("--decoding", "eaacd,cad,dola", "--decoding-config", json.dumps(config))
    with drafting(model, folder, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def letters(model):
    return AutoTokenizer.from_pretrained(model).encode("abcdefghijklmnopqrstuvwxyz")


def greedy(reference, options, count, prompt=PROMPT, allowed=None, penalty=0):
    """The reference's tokens, and its step for each."""
    tokens, steps = [], []
    for _ in range(count):
        steps += reference.steps(prompt + tokens, options, len(prompt + tokens) - 1, allowed)
        logits = steps[-1].logits - penalty * np.isin(range(len(steps[-1].logits)), tokens)
        tokens.append(int(max(allowed or range(len(logits)), key=logits.__getitem__)))
    return tokens, steps


def scripted(tokens, wrong=(1, 3), prompt=PROMPT):
    """By default the steps after the first token accept no draft, then one, then both."""
    return {"scripted": prompt + [token ^ (at in wrong) for at, token in enumerate(tokens)]}


def accepting(server, drafts, *args, **body):
    """The one choice of a request, in which so many drafts must be accepted."""
    before = server.metric(ACCEPTED)
    (choice,) = server.complete(*args, **body)
    server.wait_for(lambda: server.metric(ACCEPTED) - before >= drafts)
    return choice


def test_start_up_checks_a_step_with_drafts(server):
    assert re.search(r"self-check passed .* shadow .* graphs \d", server.log())
    assert "Async scheduling: True." in server.log()


@pytest.mark.parametrize(
    "options",
    [
        OPTIONS,
        {"decoding": "cad", "passage_tokens": [1, 4]},
        {"decoding": "dola"},
        {"decoding": "temper"},
    ],
    ids=label,
)
def test_every_acceptance_length_matches_the_reference(server, reference, options):
    tokens, steps = greedy(reference, options, 7)
    choice = accepting(server, 3, PROMPT, options | scripted(tokens), max_tokens=7, logprobs=3)
    assert choice["token_ids"] == tokens
    assert_steps_match(generated_logprobs(choice), steps)
    if options.get("decoding") not in ("dola", "temper"):  # those have no shadow
        assert "Replayed a graph of 4 rows" in server.log()  # a step's three rows, in one pass


def test_end_matches_the_reference_at_every_acceptance_length(checkpoint, tmp_path):
    deep, options = checkpoint("qwen"), {"decoding": "end"}  # `end` compares several upper layers
    tokens, steps = greedy(Reference(deep), options, 7)
    with drafting(deep, tmp_path, "--decoding", "end") as server:
        choice = accepting(server, 3, PROMPT, options | scripted(tokens), max_tokens=7, logprobs=3)
    assert choice["token_ids"] == tokens
    assert_steps_match(generated_logprobs(choice), steps)


def test_the_ngram_drafter_matches_the_reference(server, reference, letters):
    prompt, allowed = letters[:2] * 2, letters[:2]
    tokens, steps = greedy(reference, OPTIONS, 6, prompt, allowed)
    body = {"max_tokens": 6, "logprobs": 3, "allowed_token_ids": allowed}
    choice = accepting(server, 1, prompt, OPTIONS, **body)
    assert choice["token_ids"] == tokens
    assert_steps_match(generated_logprobs(choice), steps)


def test_the_greedy_skip_is_kept_and_counters_count_emitted_tokens(server, reference):
    tokens, steps = greedy(reference, OPTIONS, 10)
    names = [f"eaacd_{name}_total" for name in ("tokens", "skipped_tokens", "lambda")]
    before = [*map(server.metric, names)]
    choice = accepting(server, 5, PROMPT, OPTIONS | scripted(tokens), max_tokens=10)
    emitted, skipped, uncertainty = np.subtract([*map(server.metric, names)], before)
    assert choice["token_ids"] == tokens
    assert 0 < skipped < emitted == 10
    assert uncertainty == pytest.approx(sum(step.uncertainty for step in steps), rel=1e-3)


def test_a_cut_off_follows_a_grammar_and_penalties_through_the_drafts(server, reference, letters):
    options, penalty = OPTIONS | {"plausibility": 1.0}, 2  # so only the top plain token is left
    tokens = []
    for _ in range(7):
        plain = reference.steps(PROMPT + tokens, {"decoding": "plain"})[-1].plain
        tokens.append(max(letters, key=lambda token: plain[token] - penalty * tokens.count(token)))
    body = {"structured_outputs": {"regex": "[a-z]{20}"}, "frequency_penalty": penalty}
    choice = accepting(server, 2, PROMPT, options | scripted(tokens, ()), max_tokens=7, **body)
    assert choice["token_ids"] == tokens


def test_observers_agree_with_the_reference_up_to_a_stop_inside_a_step(
    server, reference, letters, model
):
    tokens, _ = greedy(reference, OPTIONS, 8, allowed=letters, penalty=2)
    text = AutoTokenizer.from_pretrained(model).decode(tokens)
    options = OPTIONS | scripted(tokens, ()) | {"risk": "report", "passage_tokens": [1, 4]}
    body = {"allowed_token_ids": letters, "presence_penalty": 2, "max_tokens": 8}
    body["stop"] = [text[3:6]]  # it ends at the second of the third step's three tokens
    options |= {"grounding": "report"}
    traced = accepting(server, 3, PROMPT, options, "/v1/decoding/explain", **body)
    assert (traced["text"], traced["token_ids"]) == (text[:3], tokens[:6])
    assert_trace_matches(reference, PROMPT, traced, OPTIONS)
    risk = RiskModel.model_validate(risk_fields()).from_features(features(traced["trace"]))
    assert traced["risk"] == pytest.approx(risk, abs=AGREEMENT)
    score = expected_score(reference, PROMPT + tokens, len(PROMPT), len(PROMPT) + 3)
    assert [each["unsupported"] for each in traced["sentences"]] == pytest.approx([score], 1e-3)


def test_grounding_is_in_order_when_some_drafts_skip(server, reference, letters):
    tokens, _ = greedy(reference, OPTIONS, 10)
    options = OPTIONS | {"grounding": "report", "passage_tokens": [1, 4]}
    drafted = accepting(server, 5, PROMPT, options | scripted(tokens, ()), max_tokens=10)
    (rejected,) = server.complete(PROMPT, options | scripted(tokens, range(10)), max_tokens=10)
    scores = [[each["unsupported"] for each in c["sentences"]] for c in (drafted, rejected)]
    assert scores[0] and scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_sampled_tokens_have_the_methods_distribution(server, reference):
    """Of two allowed tokens one is always drafted, which must not make it any likelier."""
    samples, temperature, prompt = 24, 2, PROMPT[:1]
    options = {"eaacd_shadow": "none", "eaacd_flatten": "on"}

    def chance(tokens, pair):
        step = reference.steps(prompt + tokens, options)[-1]
        return softmax(step.logits[pair] / temperature)[0]

    first = reference.steps(prompt, options)[-1]
    pair = [int(token) for token in np.argsort(first.logits)[[130, 129]]]
    body = {"allowed_token_ids": pair, "temperature": temperature, "n": samples, "seed": 0}
    choices = server.complete(prompt, options | {"scripted": pair[:1] * 9}, max_tokens=4, **body)
    draws = [(c["token_ids"][:at], c["token_ids"][at]) for c in choices for at in (1, 2, 3)]
    hits = np.array([token == pair[0] for _, token in draws])
    chances = np.array([chance(before, pair) for before, _ in draws])
    spread = (chances * (1 - chances)).sum() ** 0.5
    assert spread > 1.5 and abs((hits - chances).sum()) < 3.5 * spread


def test_reencode_is_refused(server):
    response = server.post("/v1/completions", prompt="a", vllm_xargs={"eaacd_shadow": "reencode"})
    assert response.status_code == 400 and "speculative decoding; use eaacd_shadow" in response.text
