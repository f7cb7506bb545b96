"""Sliding windows and preemption, on two tensor-parallel ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.compare import (
    assert_matches_reference,
    assert_steps_match,
    assert_trace_matches,
    generated_logprobs,
    label,
    prompt_logprobs,
    random_prompt,
)
from tests.support.reference import Reference
from tests.support.risk import AGREEMENT, assert_risks_agree, events, risk_file
from tests.support.server import serve

pytestmark = pytest.mark.slow

WINDOW = 20  # in the first and last of the fixture's three layers
AMATEUR = "qwen-small"  # whose layers have the same names as the model's
CASES = [
    {},
    {"eaacd_shadow": "reencode"},
    {"eaacd_shadow": "none", "eaacd_experts": "routed"},
    {"decoding": "cad", "passage_tokens": [2, 12]},
    {"decoding": "dola"},
    {"decoding": "scmoe"},
    {"decoding": "cd"},
]


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    """One rank and two."""
    model = checkpoint("qwen-sliding")
    config = {"cd_amateur": str(checkpoint(AMATEUR))}
    config["risk_model"] = risk_file(tmp_path_factory.mktemp("risk"), model, "eaacd")
    flags = (
        *("--decoding", "eaacd,cad,dola,scmoe,cd", "--decoding-config", json.dumps(config)),
        *("--max-model-len", 96, "--num-gpu-blocks-override", 40, "--max-num-batched-tokens", 32),
        *("--max-num-seqs", 16, "--kv-cache-memory-bytes", 2**26),
    )
    with serve(model, *flags) as one, serve(model, *flags, "--tensor-parallel-size", 2) as two:
        yield one, two


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(checkpoint("qwen-sliding"), amateur=checkpoint(AMATEUR))


@pytest.mark.parametrize("options", CASES, ids=label)
def test_sliding_window(ranks, reference, options):
    prompt = random_prompt(60, 3 * WINDOW)
    assert reference.model.windows[-1] == WINDOW
    for server in ranks:
        assert_matches_reference(server, reference, prompt, options)


def test_two_ranks_pick_the_groups_and_masks_of_one(ranks, reference):
    prompt = random_prompt(61)
    one, two = (s.complete(prompt, route="/v1/decoding/explain", max_tokens=8)[0] for s in ranks)
    assert "Worker_TP1" in ranks[1].log()
    assert any(entry["masked_positions"] for entry in one["trace"])
    for key in ("token_id", "high_group", "low_groups", "masked_positions"):
        assert [entry[key] for entry in one["trace"]] == [entry[key] for entry in two["trace"]]
    assert_trace_matches(reference, prompt, two, {})


def test_two_ranks_give_the_risk_of_one(ranks):
    one, two = (assert_risks_agree(server, random_prompt(62), {}) for server in ranks)
    assert one["risk"] == pytest.approx(two["risk"], abs=AGREEMENT)
    assert "hidden_means" not in one


def test_risks_in_a_mixed_batch_under_preemption(ranks):
    server, _ = ranks
    prompts = [random_prompt(90 + i, 14) for i in range(10)]
    cases = [{"risk": "report"} if i % 3 else {"decoding": "plain"} for i in range(len(prompts))]

    def ask(prompt, options, streamed):
        body = {"max_tokens": 36, "temperature": 0, "ignore_eos": True}
        if not streamed:
            return server.complete(prompt, options, **body)
        *_, last = events(server, "/v1/completions", prompt=prompt, vllm_xargs=options, **body)
        return last["choices"]

    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(cases)) as pool:
        choices = list(pool.map(ask, prompts, cases, [False, True] * 5))
    assert server.metric("vllm:num_preemptions_total") > before
    traced = server.complete(prompts, route="/v1/decoding/explain", max_tokens=36)
    for options, (choice,), alone in zip(cases, choices, traced, strict=True):
        expected = pytest.approx(alone["risk"], abs=AGREEMENT) if "risk" in options else None
        assert choice.get("risk") == expected


def test_preemption(ranks, reference):
    server, _ = ranks
    cases = [(random_prompt(70 + i, 14), options) for i, options in enumerate(CASES * 2)]
    scoring = {"max_tokens": 36, "logprobs": 2, "prompt_logprobs": 2}
    with ThreadPoolExecutor(len(cases)) as pool:
        choices = list(pool.map(lambda case: server.complete(*case, **scoring)[0], cases))
    assert server.metric("vllm:num_preemptions_total") >= len(CASES)
    for (prompt, options), choice in zip(cases, choices, strict=True):
        steps = reference.steps(prompt + choice["token_ids"][:-1], options)
        assert_steps_match(prompt_logprobs(choice) + generated_logprobs(choice), steps)
