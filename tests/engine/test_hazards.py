"""What vLLM's engine does to requests. Each test also shows that its hazard really occurred."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.checkpoints import CONTEXT, EOS, VOCAB
from tests.support.compare import (
    SAMPLED,
    assert_flattening_matches,
    assert_matches_reference,
    assert_steps_match,
    generated_logprobs,
    prompt_logprobs,
    random_prompt,
)

METHODS = ["eaacd", "plain", "temper", "dola", "end", "scmoe", "cd"]
CUT_OFF = [{"decoding": m, "plausibility": 0.9} for m in ("eaacd", "dola", "end", "scmoe", "cd")]
each_cut_off = pytest.mark.parametrize("options", CUT_OFF, ids=lambda options: options["decoding"])


def assert_continues(reference, prompt, choice, options):
    steps = reference.steps(prompt + choice["token_ids"][:-1], options, first=len(prompt) - 1)
    assert_steps_match(generated_logprobs(choice), steps)
    return steps


def test_mixed_methods_share_a_batch_with_an_abort(server, reference):
    cases = [{"decoding": method} for method in METHODS] + [
        {"decoding": "cad", "passage_tokens": [2, 20]},
        {"decoding": "cad", "passage_tokens": [15, 35], "cad_alpha": "adaptive"},
        {"eaacd_shadow": "reencode"},
        {"eaacd_shadow": "none"},
        {"eaacd_groups": 2, "eaacd_beta": 1.5},
        {"eaacd_groups": 6, "eaacd_experts": "routed"},
        {"decoding": "scmoe", "scmoe_rank": 3},
    ]
    prompts = [random_prompt(100 + i, 5 + 4 * i) for i in range(len(cases))]
    steps_before = server.metric("vllm:iteration_tokens_total_count")
    tokens_before = server.metric("vllm:generation_tokens_total")

    def ask(i):
        return server.complete(
            prompts[i], cases[i], max_tokens=4 + i % 5, logprobs=3, prompt_logprobs=3
        )[0]

    endless = {"prompt": "Abort me", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(len(cases)) as pool:
        with server.http.stream("POST", "/v1/completions", json=endless) as stream:
            chunks = stream.iter_lines()
            next(chunks)
            futures = [pool.submit(ask, i) for i in range(len(cases))]
            futures[0].result()
        choices = [future.result() for future in futures]
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.1)

    tokens = server.metric("vllm:generation_tokens_total") - tokens_before
    assert tokens < 1000, "the stream was not aborted"
    assert server.metric("vllm:iteration_tokens_total_count") - steps_before < tokens, "no batching"
    for prompt, options, choice in zip(prompts, cases, choices, strict=True):
        steps = reference.steps(prompt + choice["token_ids"][:-1], options)
        assert_steps_match(prompt_logprobs(choice) + generated_logprobs(choice), steps)


def test_chunked_prefill(server, reference):
    def shadow_tokens():
        server.complete([1], max_tokens=1)  # a prompt's are counted with the method's next token
        return server.metric("eaacd_shadow_tokens_total", method="eaacd")

    before, prompt = shadow_tokens(), random_prompt(3, 280)  # over --max-num-batched-tokens
    options, body = {"score_from": 241}, {"max_tokens": 1, "logprobs": 5, "prompt_logprobs": 5}
    (choice,) = server.complete(prompt, options, **body)
    steps = reference.steps(prompt, options, first=240)
    assert_steps_match(prompt_logprobs(choice)[240:] + generated_logprobs(choice), steps)
    # A row in the second chunk hid a position from the first, and no row ran twice.
    masks = [step.trace["masked_positions"] for step in steps]
    assert any(mask and min(mask) < 256 for mask in masks[16:])
    assert shadow_tokens() - before == sum(map(bool, masks))


def test_reencode_spans_several_forward_passes(server, reference):
    options = {"eaacd_shadow": "reencode", "eaacd_beta": 1}
    prompt = random_prompt(4, 300)
    (choice,) = server.complete(prompt, options, max_tokens=1, logprobs=5)
    (step,) = assert_continues(reference, prompt, choice, options)
    assert len(prompt) - step.trace["masked_positions"][0] > 256  # --max-num-batched-tokens


@pytest.mark.parametrize("method", ["eaacd", "dola", "scmoe", "cd"])
def test_prefix_cache_filled_by_other_methods(server, reference, method):
    prompt, options = random_prompt(f"prefix {method}", 70), {"decoding": method}
    server.complete(prompt, {"decoding": "plain"})
    server.complete(prompt, {"decoding": "scmoe", "scmoe_rank": 5})
    hits = []
    for _ in range(2):
        before = server.metric("vllm:prefix_cache_hits_total")
        (choice,) = server.complete(prompt, options, logprobs=5)
        hits.append(server.metric("vllm:prefix_cache_hits_total") - before)
        assert_continues(reference, prompt, choice, options)
    # Others' blocks hold no second KV cache, so only the method's own may be reused.
    assert hits == ([0, 64] if method in ("scmoe", "cd") else [64, 64])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("method", ["eaacd", "scmoe"])
def test_scores_are_the_same_cold_and_warm(server, reference, method, order):
    context = random_prompt(f"context {method} {order}", 45)
    options = {"decoding": method, "score_from": len(context)}
    prompts = [context + random_prompt(seed, 5) for seed in (5, 6)][::order]
    for cached, prompt in zip((0, 32, 32), [*prompts, prompts[0]], strict=True):
        scores = prompt_logprobs(server.complete(prompt, options, prompt_logprobs=2)[0])
        assert scores[:cached] == [None] * cached
        expected = reference.steps(prompt[:-1], {"decoding": "plain"})[cached:44]
        assert_steps_match(
            scores[cached:], expected + reference.steps(prompt[:-1], options, first=44)
        )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_list_of_prompts(server, reference, max_tokens):
    prompts = [random_prompt(7, 12), random_prompt(8, 9)]
    ours, plain = (
        server.complete(prompts, xargs, echo=True, logprobs=1, max_tokens=max_tokens)
        for xargs in ({}, {"decoding": "plain"})
    )
    for prompt, choice, other in zip(prompts, ours, plain, strict=True):
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None and len(scores) == len(prompt) - 1 + max_tokens
        assert scores != pytest.approx(other["logprobs"]["token_logprobs"][1:], abs=0.05)
        served = [{token: score} for token, score in zip(prompt[1:], scores, strict=False)]
        assert_steps_match(served, reference.steps(prompt[:-1]))


def test_seeded_samples_repeat_and_differ_from_each_other(server, reference):
    prompt, sampling = random_prompt(9, 20), {"temperature": 1, "seed": 7, "n": 3, "logprobs": 2}
    first, second = (server.complete(prompt, **sampling) for _ in range(2))
    assert [c["token_ids"] for c in first] == [c["token_ids"] for c in second]
    assert len({tuple(choice["token_ids"]) for choice in first}) > 1
    for choice in first:
        assert_continues(reference, prompt, choice, SAMPLED)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("flatten", ["auto", "on", "off"])
def test_flattening_of_prompt_scores_and_of_new_tokens(server, reference, flatten, temperature):
    assert_flattening_matches(server, reference, random_prompt(9, 20), flatten, temperature)


def test_penalties_and_bias_act_on_the_contrasted_logits(server, reference):
    prompt, bias, penalty = random_prompt(10, 30), {5: 6.0, 9: 5.0}, 1.6
    (choice,) = server.complete(
        prompt,
        max_tokens=8,
        logprobs=1,
        logit_bias=bias,
        repetition_penalty=penalty,
        presence_penalty=2,
    )
    steps, tokens = assert_continues(reference, prompt, choice, {}), choice["token_ids"]
    for i, step in enumerate(steps):
        logits = step.logits.copy()
        logits[list(bias)] += list(bias.values())
        for token in set(prompt + tokens[:i]):
            logits[token] *= 1 / penalty if logits[token] > 0 else penalty
        logits[list(set(tokens[:i]))] -= 2
        assert tokens[i] == logits.argmax()
    assert tokens != [step.logits.argmax() for step in steps]


def test_stop_strings(server):
    letters = {"allowed_token_ids": list(range(64, 90)), "max_tokens": 12}
    (whole,) = server.complete("Stop", **letters)
    stop = whole["text"][6:8]
    (stopped,) = server.complete("Stop", stop=[stop], **letters)
    assert stopped["finish_reason"] == "stop"
    assert stopped["text"] == whole["text"][: whole["text"].index(stop)]


def test_counters_leave_out_what_the_engine_ran_past_a_stop_string(server, reference):
    """Each method's own counters, from a batch that mixes them."""
    prompt, body = random_prompt(13, 9), {"allowed_token_ids": [*range(64, 90)], "max_tokens": 40}
    methods, names = ("eaacd", "temper", "plain"), ("tokens", "lambda")

    def counters(method):
        return np.array([server.metric(f"eaacd_{name}_total", method=method) for name in names])

    def stopped(method):
        return server.complete(prompt, {"decoding": method}, stop=[stops[method]], **body)[0]

    stops = {m: server.complete(prompt, {"decoding": m}, **body)[0]["text"][4:6] for m in methods}
    before = [*map(counters, methods)]
    with ThreadPoolExecutor() as pool:
        choices = [*pool.map(stopped, methods)]
    for method, choice, old in zip(methods, choices, before, strict=True):
        tokens = choice["token_ids"]
        steps = reference.steps(prompt + tokens[:-1], {"decoding": "temper"}, len(prompt) - 1)
        uncertainty = sum(step.uncertainty for step in steps) * (method != "plain")
        assert len(tokens) <= 6
        assert counters(method) - old == pytest.approx([len(tokens), uncertainty], rel=1e-3)


@each_cut_off
def test_cut_off_with_structured_output(server, reference, options):
    pattern = "[0-9]{3}-[xy]"
    (choice,) = server.complete(
        "Code:", options, max_tokens=8, ignore_eos=False, structured_outputs={"regex": pattern}
    )
    assert re.fullmatch(pattern, choice["text"])
    # Without the grammar, the cut-off would have left none of its tokens.
    (step,) = reference.steps(
        choice["prompt_token_ids"], {"decoding": "plain", "plausibility": 0.9}, 4
    )
    assert step.logprobs[15:25].max() == -float("inf")  # the digits


def test_json_schema(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (choice,) = server.complete(
        "JSON:",
        max_tokens=200,
        ignore_eos=False,
        logit_bias=dict.fromkeys([197, 198, 201, 220], -100),  # whitespace
        structured_outputs={"json": schema | {"additionalProperties": False}},
    )
    assert json.loads(choice["text"])["ok"] in (True, False)


@each_cut_off
@pytest.mark.parametrize("constraint", ["allowed_token_ids", "bad_words", "min_tokens"])
def test_cut_off_is_taken_over_the_allowed_tokens(server, reference, options, constraint):
    options = options | {"plausibility": 1}  # only the best token survives, and it is then banned
    for seed in range(11, 99):
        prompt = random_prompt(seed, 6)
        best = int(reference.steps(prompt, {"decoding": "plain"}, first=5)[0].logits.argmax())
        if best < 94:  # printable, so that it can be a bad word
            break
    allowed = [t for t in range(VOCAB) if t != best and (constraint != "min_tokens" or t != EOS)]
    request = {
        "allowed_token_ids": {"allowed_token_ids": allowed},
        "bad_words": {"bad_words": [chr(33 + best)]},
        "min_tokens": {"min_tokens": 1, "stop_token_ids": [best]},
    }[constraint]
    (choice,) = server.complete(prompt, options, max_tokens=1, **request)
    (step,) = reference.steps(prompt, options, first=5, allowed=allowed)
    assert choice["token_ids"] == [allowed[step.logits[allowed].argmax()]]


@each_cut_off
def test_cut_off_is_taken_after_biases_and_penalties(server, reference, options):
    options, prompt = options | {"plausibility": 1}, random_prompt(12, 6)
    z = reference.steps(prompt, {"decoding": "plain"}, first=5)[0].plain
    worst, *_, second, best = z.argsort().tolist()
    for bias, token in (({worst: 100}, worst), ({best: -100}, second)):
        (choice,) = server.complete(prompt, options, max_tokens=1, logit_bias=bias)
        assert options["decoding"] == "end" or choice["token_ids"] == [token]
        assert choice["token_ids"] != [best]  # END keeps the other tokens, at their plain logits

    # With one plausible token at each step, a method can only follow the penalised plain logits.
    penalised = {"max_tokens": 24, "repetition_penalty": 2.0, "frequency_penalty": 2.0}
    ours, plain = (
        server.complete(prompt, o, **penalised) for o in (options, {"decoding": "plain"})
    )
    assert options["decoding"] == "end" or ours[0]["token_ids"] == plain[0]["token_ids"]


@pytest.mark.parametrize("method", METHODS)
def test_one_token_prompt(server, reference, method):
    assert_matches_reference(server, reference, [42], {"decoding": method})


def test_full_context(server, reference):
    prompt = random_prompt(12, CONTEXT - 2)
    (choice,) = server.complete(prompt, max_tokens=2, logprobs=5)
    assert len(prompt + choice["token_ids"]) == CONTEXT
    assert_continues(reference, prompt, choice, {})


def test_a_full_batch_of_longest_echo_requests(server):
    """More scored rows in one step than one call takes."""
    prompts = [random_prompt(200 + i, CONTEXT - 1) for i in range(8)]
    choices = server.complete(
        prompts, {"eaacd_shadow": "none"}, echo=True, logprobs=0, max_tokens=0
    )
    (alone,) = server.complete(
        prompts[5][:40], {"eaacd_shadow": "none"}, echo=True, logprobs=0, max_tokens=0
    )
    scores = [choice["logprobs"]["token_logprobs"] for choice in choices]
    assert [len(row) for row in scores] == [CONTEXT - 1] * 8
    assert scores[5][1:40] == pytest.approx(alone["logprobs"]["token_logprobs"][1:], abs=0.005)
