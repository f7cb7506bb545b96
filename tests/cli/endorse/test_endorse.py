import io
import json
import math

import pytest

from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.endorse import endorsement
from eaacd_vllm.cli.endorse.endorsement import (
    Candidate,
    EndorseOptions,
    Endorser,
    Fact,
    supported_facts,
    with_facts,
)

LONG = "It opened in 1973. Utzon drew it."
OPTIONS = ("--samples", 3, "--max-tokens", 6, "--split", "sentences", "--json")


def test_support_is_the_chance_of_yes_against_each_other_sample(eaacd, client):
    reply = json.loads(eaacd("endorse", "Who?", *OPTIONS).out)
    samples = reply["samples"]
    assert len({sample["text"] for sample in samples}) == 3
    assert reply["answer"] == max(samples, key=lambda sample: sample["support"])["text"]

    def chance(reference, claim):
        prompt = endorsement._CHECK.format(
            topic="Who?", reference=" ".join(reference.split()), claim=claim
        )
        choices = client.complete(
            prompt=[prompt + " yes", prompt + " no"],
            max_tokens=0,
            echo=True,
            logprobs=1,
            vllm_xargs={"decoding": "plain"},
        )["choices"]
        start = len(client.tokenize(prompt))
        yes, no = (math.exp(sum(c["logprobs"]["token_logprobs"][start:])) for c in choices)
        return yes / (yes + no)

    fact = samples[0]["facts"][0]
    expected = sum(chance(other["text"], fact["text"]) for other in samples[1:]) / 2
    assert fact["support"] == pytest.approx(expected, rel=1e-2)
    assert json.loads(eaacd("endorse", "Who?", *OPTIONS).out)["answer"] == reply["answer"]


@pytest.mark.parametrize("threshold", [0, 1])
def test_regenerate_answers_from_the_supported_facts(eaacd, client, threshold):
    options = (*OPTIONS, "--mode", "regenerate", "--threshold", threshold)
    reply = json.loads(eaacd("endorse", "Who?", *options).out)
    facts = [fact["text"] for sample in reply["samples"] for fact in sample["facts"]]
    prompt = "Who?" if threshold else with_facts("Who?", "Who?", facts)
    (choice,) = client.complete(
        prompt=prompt, max_tokens=6, temperature=0, vllm_xargs={"decoding": "plain"}
    )["choices"]
    assert reply["answer"] == choice["text"].strip()


def test_sentences_and_listed_facts():
    text = "1. It opened in 1973. It cost 1.5 million!\nUtzon drew it"
    assert endorsement.sentences(text) == [
        "1. It opened in 1973.",
        "It cost 1.5 million!",
        "Utzon drew it",
    ]
    assert endorsement.bullets("- One.\n-\n- Two - or so.\nDone") == ["One.", "Two - or so."]


@pytest.mark.parametrize(
    ("answer", "split", "asked"),
    [(LONG, "model", True), (LONG, "sentences", False), ("Jørn Utzon", "model", False)],
)
def test_the_model_is_asked_to_split_only_long_answers(server, client, answer, split, asked):
    before = server.metric("vllm:prompt_tokens_total")
    assert Endorser(Prompts(client), EndorseOptions(split=split), max_tokens=4)._split(answer)
    assert (server.metric("vllm:prompt_tokens_total") > before) is asked


def test_only_supported_facts_go_in_and_after_the_examples():
    candidates = [Candidate("", [Fact("x", 0.9), Fact("y", 0.2)]), Candidate("", [Fact("x", 0.6)])]
    prompt = with_facts("Q: why\nA: so\n\nQ: why\nA:", "why", supported_facts(candidates, 0.5))
    assert prompt == "Q: why\nA: so\n\nKnown facts: x;\nQ: why\nA:"


def test_control_characters_from_the_model_do_not_reach_the_terminal(eaacd):
    options = ("Who?", "--chat", "--samples", 2, "--max-tokens", 16)
    assert not json.loads(eaacd("endorse", *options, "--json").out)["answer"].isprintable()
    printed = eaacd("endorse", *options)
    assert (printed.out + printed.err).replace("\n", "").isprintable()


def test_endorse_is_a_method_in_evaluations(eaacd, jsonl, tmp_path):
    data = jsonl([{"question": "Who?", "answer": "me"}])
    spec = "endorse:samples=3:split=sentences"
    eaacd(
        "eval",
        "--data",
        data,
        "--methods",
        spec,
        "--max-tokens",
        1,
        "--grader=match",
        "--output",
        tmp_path,
    )
    (task,) = json.loads((tmp_path / "results.json").read_text())["tasks"]
    plain, endorsed = task["methods"]
    assert endorsed["method"] == spec
    assert plain["items"][0]["confidence"] < 0 <= endorsed["items"][0]["confidence"] <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([" "], "empty"),
        (["x" * 2000], "exceed the server's --max-model-len"),
        (["Who?", "--mode", "vote"], "'select' or 'regenerate'"),
        (["Who?", "--temperature", "0"], "temperature"),
    ],
)
def test_bad_input_is_refused(refusal, options, message):
    assert message in refusal("endorse", *options)


def test_standard_input_must_be_utf8(refusal, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Où?".encode("latin-1"))))
    assert "not valid UTF-8" in refusal("endorse", "-")
