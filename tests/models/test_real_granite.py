"""The real model, against values from an independent implementation."""

import json
import os
from pathlib import Path

import openai
import pytest

from tests.support.compare import TOLERANCE, generated_logprobs, label, prompt_logprobs
from tests.support.granite import only_granite
from tests.support.server import serve

pytestmark = pytest.mark.slow

GOLDEN = json.loads((Path(__file__).parents[1] / "data/granite.json").read_text())
CAD = json.loads((Path(__file__).parents[1] / "data/granite_cad.json").read_text())
SPAIN = GOLDEN["next_token"][1]["prompt"]  # where EAACD changes the next token


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    flags = ("--decoding", "eaacd,cad", "--dtype", "float32", "--max-num-batched-tokens", 20)
    flags += ("--max-num-seqs", 20)
    with only_granite(tmp_path_factory), serve(GOLDEN["model"], *flags, timeout=900) as server:
        yield server


@pytest.fixture
def client(granite):
    with openai.OpenAI(base_url=f"{granite.url}/v1", api_key="unused") as client:
        yield client


def options(name):
    return (
        {"decoding": "plain"} if name == "plain" else {"eaacd_shadow": name.removeprefix("shadow=")}
    )


@pytest.mark.parametrize("name", ["plain", "shadow=query", "shadow=reencode", "shadow=none"])
def test_next_token(granite, name):
    cases = GOLDEN["next_token"]
    prompts = [case["token_ids"] for case in cases]
    choices = granite.complete(prompts, options(name), max_tokens=1, logprobs=10)
    for case, choice in zip(cases, choices, strict=True):
        (served,) = generated_logprobs(choice)
        for token, expected in case["top_logprobs"][name].items():
            assert served[int(token)] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("name", ["plain", "shadow=query", "shadow=reencode"])
def test_prompt_logprobs(granite, name):
    tokens, entries = GOLDEN["prompt_logprobs"].values()
    (choice,) = granite.complete(tokens, options(name), max_tokens=1, prompt_logprobs=0)
    served = prompt_logprobs(choice)
    for entry in entries:
        index = entry["index"]
        assert served[index - 1][tokens[index]] == pytest.approx(entry[name], abs=TOLERANCE)


@pytest.mark.parametrize("case", CAD["cases"], ids=lambda case: label(case["options"]))
def test_cad_cold_and_warm(granite, case):
    """The passage straddles a block of 16 tokens and a chunk of 20."""
    options = {"decoding": "cad", "passage": CAD["passage"]} | case["options"]
    body = {"max_tokens": 1, "logprobs": 10, "cache_salt": label(case["options"])}
    (cold,) = granite.complete(
        CAD["prompt"], options | {"score_from": 40}, prompt_logprobs=10, **body
    )
    hits = granite.metric("vllm:prefix_cache_hits_total")
    (warm,) = granite.complete(CAD["prompt"], options, **body)
    assert granite.metric("vllm:prefix_cache_hits_total") >= hits + 32
    served = prompt_logprobs(cold)[-2:] + generated_logprobs(cold) + generated_logprobs(warm)
    for top, expected in zip(served, case["top_logprobs"] + case["top_logprobs"][-1:], strict=True):
        assert {token: top[int(token)] for token in expected} == pytest.approx(
            expected, abs=TOLERANCE
        )


def test_groups_and_masks(granite):
    cases = GOLDEN["next_token"]
    prompts = [case["prompt"] for case in cases]
    choices = granite.complete(prompts, route="/v1/decoding/explain", max_tokens=1)
    for case, choice in zip(cases, choices, strict=True):
        (entry,) = choice["trace"]
        assert entry["lambda"] == pytest.approx(case["lambda"], abs=1e-4)
        assert entry["high_group"] == case["high_group"]
        assert entry["masked_positions"] == case["masked_positions"]


def test_skipping_changes_no_sampled_token(granite):
    samples = 10 if os.environ.get("FULL") == "1" else 1  # 2,000 tokens take eight minutes
    topics = ["rivers", "bread", "chess", "bees", "tides"]
    prompts = [f"Question: What do you know about {topic}?\nAnswer: Here is" for topic in topics]
    body = {"temperature": 0.7, "top_p": 0.95, "seed": 1, "n": samples, "max_tokens": 40}
    before = granite.metric("eaacd_skipped_tokens_total")
    skipping, full = (
        [choice["token_ids"] for choice in granite.complete(prompts, options, **body)]
        for options in ({}, {"eaacd_skip": "off"})
    )
    assert sum(map(len, full)) == 200 * samples and skipping == full
    assert granite.metric("eaacd_skipped_tokens_total") - before > 20 * samples


def test_openai_completions(granite, client):
    request = {"model": granite.model, "prompt": SPAIN, "max_tokens": 3, "temperature": 0}
    text = client.completions.create(**request).choices[0].text
    streamed = "".join(c.choices[0].text for c in client.completions.create(**request, stream=True))
    plain = client.completions.create(**request, extra_body={"vllm_xargs": {"decoding": "plain"}})
    assert text == streamed != plain.choices[0].text


def test_openai_chat(granite, client):
    messages = [{"role": "user", "content": "Name a river."}]
    request = {"model": granite.model, "messages": messages, "max_tokens": 3, "temperature": 0}

    def scores(choices):
        return [
            token.logprob
            for choice in choices
            if choice.logprobs
            for token in choice.logprobs.content
        ]

    def streamed(**extra):
        chunks = client.chat.completions.create(**request, logprobs=True, stream=True, **extra)
        return scores(chunk.choices[0] for chunk in chunks)

    whole = scores(client.chat.completions.create(**request, logprobs=True).choices)
    assert streamed() == pytest.approx(whole, abs=1e-3)
    assert streamed(extra_body={"vllm_xargs": {"decoding": "plain"}}) != pytest.approx(
        whole, abs=0.01
    )
