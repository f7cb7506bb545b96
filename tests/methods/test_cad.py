"""Context-aware decoding against the reference. The server prefills 32 tokens at a time."""

import pytest

from tests.support.compare import (
    TOLERANCE,
    assert_matches_reference,
    assert_steps_match,
    assert_trace_matches,
    generated_logprobs,
    label,
    random_prompt,
)

pytestmark = pytest.mark.older

CAD = {"decoding": "cad", "passage_tokens": [0, 3, 12, 37]}
CASES = [
    {},
    {"cad_shadow": "reencode"},
    {"cad_alpha": "adaptive"},
    {"cad_alpha": 2, "plausibility": 0.05},
    {"passage_tokens": [30, 40]},  # up to the row that samples
    {"passage_tokens": [39, 40], "cad_shadow": "reencode"},
]


@pytest.mark.parametrize("options", CASES, ids=label)
def test_scores_and_samples_match_the_reference(server, reference, options):
    steps = assert_matches_reference(server, reference, random_prompt(0), CAD | options)
    assert abs(steps[-1].logits - steps[-1].plain).max() > 10 * TOLERANCE


@pytest.mark.parametrize("shadow", ["query", "reencode"])
def test_a_passage_in_blocks_that_a_plain_request_cached(server, reference, shadow):
    prompt, options = random_prompt(5, 300), CAD | {"cad_shadow": shadow}
    options["passage_tokens"] = [100, 140, 250, 270]
    server.complete(prompt, {"decoding": "plain"}, max_tokens=1)
    before = server.metric("vllm:prefix_cache_hits_total")
    (choice,) = server.complete(prompt, options, max_tokens=3, logprobs=5)
    assert server.metric("vllm:prefix_cache_hits_total") - before >= 256
    steps = reference.steps(prompt + choice["token_ids"][:-1], options, len(prompt) - 1)
    assert_steps_match(generated_logprobs(choice), steps)


def test_the_trace_gives_the_log_probability_without_the_passage(server, reference):
    prompt = random_prompt(6)
    (choice,) = server.complete(prompt, CAD, "/v1/decoding/explain")
    assert_trace_matches(reference, prompt, choice, CAD)
    assert choice["passage_tokens"] == CAD["passage_tokens"]
    steps = reference.steps(prompt + choice["token_ids"][:-1], CAD, len(prompt) - 1)
    for entry, step in zip(choice["trace"], steps, strict=True):
        expected = step.trace["without_passage"][entry["token_id"]]
        assert entry["logprob_without_passage"] == pytest.approx(expected, abs=TOLERANCE)
