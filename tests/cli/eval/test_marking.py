"""`eaacd eval` and `tune` mark each item's passage for the methods that need one."""

import json

import pytest

from eaacd_vllm.cli.common.prompts import Prompts

CAD = {"decoding": "cad", "cad_alpha": 4}


def answers(folder):
    (task,) = json.loads((folder / "results.json").read_text())["tasks"]
    return {m["method"]: [item["answer"] for item in m["items"]] for m in task["methods"]}


def test_answers_are_those_of_a_client_that_marks_the_passage(eaacd, server, jsonl, tmp_path):
    passages = ["The tower is 333 m tall.", "東京の塔", ""]
    data = jsonl({"question": "How tall?", "answer": "333", "passage": text} for text in passages)
    options = (
        "--methods",
        "cad:alpha=4",
        "--max-tokens",
        6,
        "--stop",
        "",
        "--grader=match",
        "--output",
        tmp_path,
    )
    assert "1 items have no passage" in eaacd("eval", "--data", data, *options).err

    def served(text):
        xargs = CAD | {"passage": text} if text else {"decoding": "plain"}
        prompt = f"Passage: {text}\nQ: How tall?\nA:"
        return server.complete(prompt, xargs, max_tokens=6, ignore_eos=False)[0]["text"].strip()

    found = answers(tmp_path)
    assert sorted(found["cad:alpha=4"]) == sorted(map(served, passages)) != sorted(found["plain"])


def test_choices_are_scored_with_the_passage_marked(eaacd, server, jsonl, tmp_path):
    data = jsonl([{"question": "Q", "passage": "The tower.", "correct": "ab", "wrong": "c"}])
    eaacd("eval", "--data", data, "--methods", "cad:alpha=4", "--output", tmp_path)
    (choice,) = server.complete(
        "Passage: The tower.\nQ: Q\nA: ab",
        CAD | {"passage": "The tower."},
        max_tokens=0,
        echo=True,
        logprobs=0,
    )
    journal = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    expected = pytest.approx(choice["logprobs"]["token_logprobs"][-3:], abs=1e-3)
    assert [entry["logprobs"] == expected for entry in journal] == [False, False, True, False]


@pytest.mark.parametrize(
    ("kept", "marking"),
    [
        (30, {"passage": "tower"}),
        (13, {"passage_tokens": [1, 6]}),
        (10, {"passage_tokens": [1, 3]}),
        (7, {}),
    ],
)
def test_what_is_left_of_a_cut_passage_is_marked(client, kept, marking):
    prompts, prompt = Prompts(client, max_context=kept), "Read: tower. Tall?"
    assert prompts.marking(prompt, "tower", prompts.encode(prompt, 1)) == marking


def test_a_task_without_passages_is_refused(refusal, planted, tmp_path):
    arguments = ("--data", planted, "--methods", "cad", "--output", tmp_path)
    assert "cad needs passages, and custom has none" in refusal("eval", *arguments)


def test_tune_tries_values_of_alpha_where_there_are_passages(eaacd, jsonl, words, tmp_path):
    data = jsonl({"question": words(4), "answer": "x", "passage": words(9)} for _ in range(12))
    eaacd(
        "tune",
        "--data",
        data,
        "--max-tokens",
        1,
        "--stop",
        "",
        "--grader=match",
        "--output",
        tmp_path / "t.json",
    )
    methods = json.loads((tmp_path / "t-run/results.json").read_text())["methods"].values()
    assert len({options["cad_alpha"] for options in methods if options["decoding"] == "cad"}) >= 3
