"""A bfloat16 server against the float32 reference."""

import numpy as np
import pytest

from tests.support.compare import error, generated_logprobs, label, prompt_logprobs, random_prompt
from tests.support.reference import Reference
from tests.support.server import serve

# Rounding this coarse flips a route or a mask here and there, so only the median is bounded.
MEDIAN_ERROR = 0.25


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ("--decoding", "eaacd,scmoe", "--dtype", "bfloat16", "--kv-cache-memory-bytes", 2**26)
    with serve(checkpoint("qwen-small"), *flags, env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.mark.parametrize("requests", [1, 3])
@pytest.mark.parametrize(
    "options", [{"decoding": "plain"}, {}, {"decoding": "scmoe", "plausibility": 0}], ids=label
)
def test_log_probabilities_are_close(server, checkpoint, options, requests):
    reference = Reference(checkpoint("qwen-small"))
    prompts = [random_prompt(seed, 20) for seed in range(requests)]
    choices = server.complete(prompts, options, max_tokens=16, logprobs=3, prompt_logprobs=3)
    for prompt, choice in zip(prompts, choices, strict=True):
        steps = reference.steps(prompt + choice["token_ids"][:-1], options)
        served = prompt_logprobs(choice) + generated_logprobs(choice)
        errors = [error(top, step) for top, step in zip(served, steps, strict=True)]
        scored, decoded = errors[: len(prompt)], errors[len(prompt) :]
        assert max(np.median(scored), np.median(decoded)) < MEDIAN_ERROR
