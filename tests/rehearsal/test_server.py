"""A real server on vLLM's GPU runner, with our kernels interpreted and its graphs replayed."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rehearsal import replay
from tests.support import toy
from tests.support.compare import (
    assert_matches_reference,
    assert_steps_match,
    assert_trace_matches,
    generated_logprobs,
    label,
    random_prompt,
)
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.risk import assert_risks_agree, risk_file
from tests.support.server import INTERPRETER, serve
from tests.support.skipping import assert_skipping_changes_no_sample
from tests.support.toy.reference import assert_gauge_is_streamed, assert_toy_is_served

pytestmark = pytest.mark.rehearsal

PROMPT = random_prompt(30, 12)  # the interpreter takes most of a second for each row
OPTIONS = {"eaacd_beta": 1.5}  # masks something in so short a prompt
CAD = {"decoding": "cad", "passage_tokens": [2, 9], "cad_alpha": "adaptive"}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    config = {"max_groups": 3, "cd_amateur": str(checkpoint("dense")), "observers": ["gauge"]}
    config["risk_model"] = risk_file(
        tmp_path_factory.mktemp("risk"), checkpoint("qwen-sure"), "eaacd"
    )
    env = plugged(tmp_path_factory.mktemp("plugins"), replay.ENTRY_POINTS | toy.ENTRY_POINTS)
    with serve(
        checkpoint("qwen-sure"),
        *("--decoding", "eaacd,cad,scmoe,cd,toy", "--decoding-config", json.dumps(config)),
        *("--async-scheduling", "--dtype", "float32", "--max-model-len", 32, "--block-size", 8),
        *("--max-num-batched-tokens", 4, "--max-num-seqs", 4, "--kv-cache-memory-bytes", 2**22),
        env=INTERPRETER | env,
    ) as running:
        yield running


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(checkpoint("qwen-sure"), amateur=checkpoint("dense"))


def test_start_up_captures_and_checks_every_kind_of_graph(server):
    # EAACD with and without a shadow, cad, and a call and a weak pass for the others; 3 sizes.
    assert f"{(2 + 1 + 3 * 2) * 3} CUDA graphs" in server.log()
    assert re.search(r"self-check passed .* graphs \d", server.log())
    assert "Async scheduling: True." in server.log()


@pytest.mark.parametrize(
    "options",
    [{}, {"eaacd_shadow": "none"}, {"decoding": "scmoe"}, {"decoding": "cd"}, CAD],
    ids=label,
)
def test_scores_and_samples_match_the_reference(server, reference, options):
    steps = assert_matches_reference(
        server, reference, PROMPT[:10], OPTIONS | options, new_tokens=2
    )
    assert options or any(step.trace["masked_positions"] for step in steps)


def test_a_method_from_another_package(server, reference):
    assert_toy_is_served(server, reference, PROMPT[:5], weight=0.7, rank=2)


def test_an_observer_from_another_package(server, reference):
    assert_gauge_is_streamed(server, reference, PROMPT[:4], max_tokens=3)


def test_a_risk_travels_with_the_steps_output(server):
    assert_risks_agree(server, PROMPT[:4], OPTIONS, max_tokens=2)


def test_three_rows_padded_to_four_then_fewer(server, reference):
    prompts = [PROMPT[:1], PROMPT[1:3], PROMPT[3:6]]
    choices = server.complete(prompts, OPTIONS, "/v1/decoding/explain", max_tokens=4)
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_trace_matches(reference, prompt, choice, OPTIONS)
    assert all(f"Replayed a graph of {rows} rows" in server.log() for rows in (1, 2, 4))


def test_a_mixed_batch_whose_requests_come_and_go(server, reference):
    """Seven requests of unequal lengths for four places, so that rows move between steps."""
    cases = [
        (OPTIONS, 6),
        ({"decoding": "scmoe", "scmoe_rank": 3}, 2),
        ({"eaacd_groups": 2, "eaacd_threshold": 0.2}, 5),
        ({"decoding": "plain"}, 1),
        ({"decoding": "cad", "passage_tokens": [1, 2]}, 3),
        ({"decoding": "cd"}, 3),
        ({"eaacd_gates": "raw", "eaacd_beta": 1.0}, 3),
    ]

    def check(index):
        (options, tokens), prompt = cases[index], PROMPT[index : index + 2 + index % 2]
        (choice,) = server.complete(prompt, options, max_tokens=tokens, logprobs=5)
        steps = reference.steps(prompt + choice["token_ids"][:-1], options, len(prompt) - 1)
        assert_steps_match(generated_logprobs(choice), steps)

    def steps_run():
        return server.metric("vllm:iteration_tokens_total_count")

    before = steps_run()
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check, range(len(cases))))
    assert steps_run() - before < 0.75 * sum(tokens for _, tokens in cases)  # they shared steps


def test_the_rows_left_by_a_skip_run_in_a_smaller_graph(server, reference):
    prompts = [[token] for token in PROMPT[:4]]
    firsts = [reference.steps(prompt, OPTIONS)[0].uncertainty for prompt in prompts]
    options = OPTIONS | {"eaacd_min_lambda": float(sum(sorted(firsts)[1:3]) / 2)}
    before = server.metric("eaacd_skipped_tokens_total")
    choices = server.complete(prompts, options, max_tokens=3, logprobs=5)
    below = 0
    for prompt, choice in zip(prompts, choices, strict=True):
        steps = reference.steps(prompt + choice["token_ids"][:-1], options)
        assert_steps_match(generated_logprobs(choice), steps)
        below += sum(step.uncertainty < options["eaacd_min_lambda"] for step in steps)
    assert 2 <= server.metric("eaacd_skipped_tokens_total") - before == below <= 10


@pytest.mark.parametrize("body", [{}, {"top_k": 5, "top_p": 0.9}], ids=["whole", "truncated"])
def test_samples_are_the_same_with_the_skip_as_without(server, body):
    def ask(options):
        prompts = [[token] for token in PROMPT[:4]]
        choices = server.complete(prompts, options, max_tokens=4, temperature=0.7, seed=1, **body)
        return [choice["token_ids"] for choice in choices]

    before = server.metric("eaacd_skipped_tokens_total")
    assert ask(OPTIONS) == ask(OPTIONS | {"eaacd_skip": "off"})
    assert 0 < server.metric("eaacd_skipped_tokens_total") - before < 16


def test_skipping_changes_no_sample_at_any_temperature_or_truncation(server):
    assert_skipping_changes_no_sample(server, [[token] for token in PROMPT[:2]], 3, examples=4)
