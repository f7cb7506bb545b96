"""Every method and option against the reference, on the standalone runner."""

import numpy as np
import pytest

from tests.support.checkpoints import VOCAB
from tests.support.compare import (
    EAACD_CASES,
    assert_matches_reference,
    generated_logprobs,
    label,
    prompt_logprobs,
    random_prompt,
)

pytestmark = pytest.mark.older

BASELINE_CASES = [
    {"decoding": "dola"},
    {"decoding": "dola", "dola_layers": "high", "plausibility": 0},
    {"decoding": "end"},
    {"decoding": "end", "end_lambda": 2.5, "plausibility": 0.2},
    {"decoding": "scmoe"},
    {"decoding": "scmoe", "scmoe_beta": 1.5, "scmoe_rank": 12, "plausibility": 0},
    {"decoding": "cd"},
    {"decoding": "cd", "cd_temperature": 2, "plausibility": 0},
    {"decoding": "cd", "score_from": 30},
    {"decoding": "plain", "plausibility": 0.3},
]


@pytest.mark.parametrize("options", EAACD_CASES + BASELINE_CASES, ids=label)
def test_scores_and_samples_match_the_reference(server, reference, options):
    assert_matches_reference(server, reference, random_prompt(0), options)


def test_the_fixture_tells_the_options_apart(reference):
    """Else a server that ignored an option would pass the test above."""
    prompt = random_prompt(0)
    default = reference.steps(prompt)
    assert np.mean([bool(step.trace["masked_positions"]) for step in default]) > 0.5
    for options in EAACD_CASES:
        if options.keys() - {"score_from", "eaacd_entropies"}:
            steps = reference.steps(prompt, options)
            gaps = [abs(a.logprobs - b.logprobs).max() for a, b in zip(default, steps, strict=True)]
            assert max(gaps) > 0.05, label(options)


@pytest.mark.parametrize("method", ["plain", "temper", "eaacd", "dola", "end", "scmoe", "cd"])
def test_returned_probabilities_sum_to_one(server, method):
    (choice,) = server.complete(
        random_prompt(1, 6), {"decoding": method}, logprobs=VOCAB, prompt_logprobs=VOCAB
    )
    for top in prompt_logprobs(choice) + generated_logprobs(choice):
        assert np.exp(list(top.values())).sum() == pytest.approx(1, abs=1e-4)


def test_temper_never_changes_a_greedy_answer(server):
    plain, temper, eaacd = (
        server.complete(random_prompt(2), {"decoding": method}, max_tokens=24)[0]["token_ids"]
        for method in ("plain", "temper", "eaacd")
    )
    assert plain == temper != eaacd
