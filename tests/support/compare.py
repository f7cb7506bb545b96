"""Holds a served answer against the reference."""

import random

import numpy as np
from scipy.special import log_softmax

TOLERANCE = 0.005
NEAR_TIE = 1e-4  # float32 rounding can flip a choice this close, and no wider one
LOWEST = -9999.0

# Each option of EAACD on its own, and the two controls.
EAACD_CASES = [
    {},
    {"eaacd_shadow": "reencode"},
    {"eaacd_shadow": "none"},
    {"eaacd_groups": 2},
    {"eaacd_groups": 8},
    {"eaacd_beta": 1.5},
    {"eaacd_threshold": 0.08},
    {"eaacd_flatten": "off"},
    {"eaacd_gates": "raw"},
    {"eaacd_experts": "routed"},
    {"eaacd_reliability": "confidence"},
    {"eaacd_reliability": "consistency"},
    {"eaacd_reliability": "router"},
    {"eaacd_entropies": "always"},
    {"plausibility": 0.05},
    {"score_from": 30},
    {"decoding": "temper"},
    {"decoding": "plain"},
]

# For the reference: what the default, `auto`, does to a sampled token.
SAMPLED = {"eaacd_flatten": "off"}


def label(options):
    return ",".join(f"{key}={value}" for key, value in options.items()) or "default"


def random_prompt(seed, length=40):
    return random.Random(seed).choices(range(256), k=length)


def generated_logprobs(choice):
    """A {token id: log-probability} for each generated token."""
    tops = choice["logprobs"]["top_logprobs"]
    return [
        {int(key.removeprefix("token_id:")): value for key, value in top.items()} for top in tops
    ]


def prompt_logprobs(choice):
    """The same for each prompt token after the first; None where there is none."""
    return [
        top and {int(token): entry["logprob"] for token, entry in top.items()}
        for top in choice["prompt_logprobs"][1:]
    ]


def error(served, step):
    expected = np.maximum(step.logprobs, LOWEST)
    return max(abs(value - expected[token]) for token, value in served.items())


def assert_steps_match(served, steps, tolerance=TOLERANCE, near_tie=NEAR_TIE, most_excused=1):
    """A position may differ only where the reference shows a near-tie, and few may."""
    errors = [error(top, step) for top, step in zip(served, steps, strict=True)]
    wrong = {i: (e, steps[i].margin) for i, e in enumerate(errors) if not e <= tolerance}
    assert all(margin < near_tie for _, margin in wrong.values()), f"(error, margin): {wrong}"
    assert len(wrong) <= most_excused, f"too many near-ties: {wrong}"


def assert_matches_reference(server, reference, prompt, options, new_tokens=4, **limits):
    """Scores `prompt` and continues it; returns the reference's steps."""
    (choice,) = server.complete(
        prompt,
        options,
        max_tokens=new_tokens,
        logprobs=5,
        prompt_logprobs=5,
        cache_salt=label(options),
    )
    tokens = prompt + choice["token_ids"][:-1]
    steps = reference.steps(tokens, options)
    unscored = max(0, options.get("score_from", 0) - 1)
    if unscored:
        steps[:unscored] = reference.steps(tokens, {"decoding": "plain"})[:unscored]
    assert_steps_match(prompt_logprobs(choice) + generated_logprobs(choice), steps, **limits)
    return steps


def assert_flattening_matches(server, reference, prompt, flatten, temperature):
    body = {"temperature": temperature, "seed": 0, "max_tokens": 2}
    options = {"eaacd_flatten": flatten}
    (choice,) = server.complete(prompt, options, logprobs=5, prompt_logprobs=5, **body)
    scored = generated = options
    if flatten == "auto":
        scored = {"eaacd_flatten": "on"}
        generated = SAMPLED if temperature else scored
    assert_steps_match(prompt_logprobs(choice), reference.steps(prompt[:-1], scored))
    steps = reference.steps(prompt + choice["token_ids"][:-1], generated, first=len(prompt) - 1)
    assert_steps_match(generated_logprobs(choice), steps)


def assert_trace_matches(reference, prompt, choice, options):
    steps = reference.steps(prompt + choice["token_ids"][:-1], options, first=len(prompt) - 1)
    for token, entry, step in zip(choice["token_ids"], choice["trace"], steps, strict=True):
        assert (entry["token_id"], entry["plain_token_id"]) == (token, step.plain.argmax())
        assert abs(entry["plain_token_logprob"] - log_softmax(step.plain).max()) < TOLERANCE
        assert abs(entry["lambda"] - step.uncertainty) < 1e-4
        assert abs(entry["plain_logprob"] - log_softmax(step.plain)[token]) < TOLERANCE
        if step.margin < NEAR_TIE:
            continue
        assert error({token: entry["logprob"]}, step) < TOLERANCE
        for key in ("high_group", "low_groups", "masked_positions"):
            assert entry[key] == step.trace.get(key, []), key
        for key in ("reliability", "penalties"):
            np.testing.assert_allclose(entry[key], step.trace.get(key, []), atol=1e-3)
