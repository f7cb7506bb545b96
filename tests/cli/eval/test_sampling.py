"""`--temperature` and `--samples`."""

import json

import pytest

from eaacd_vllm.observers.risk.model import RiskModel

MATCH = "--grader=match"
SAMPLED = ("--temperature", 1.5, "--max-tokens", 3, "--stop", "")


def results(folder):
    (task,) = json.loads((folder / "results.json").read_text())["tasks"]
    return task


def answers(folder):
    return [item["answer"] for item in results(folder)["methods"][0]["items"]]


@pytest.fixture
def data(jsonl, words):
    return jsonl({"question": words(6), "answer": "x"} for _ in range(4))


def test_samples_differ_from_each_other_and_repeat_by_seed(eaacd, data, tmp_path):
    def run(name, *more):
        common = ("--data", data, "--methods", "eaacd", "--output", tmp_path / name)
        eaacd("eval", MATCH, *common, *SAMPLED, "--samples", 3, *more)
        return answers(tmp_path / name)

    first = run("first")
    assert len(first) == 12 and len(set(first)) > 8
    assert first == run("again") and sorted(first) != sorted(run("other", "--seed", 1))
    journal = (tmp_path / "first/journal.jsonl").read_text()
    assert run("first") == first and (tmp_path / "first/journal.jsonl").read_text() == journal


def test_more_samples_of_the_same_questions_do_not_narrow_an_interval(
    eaacd, server, jsonl, words, tmp_path
):
    """Here a question's samples agree, so four say little more than one."""
    questions = [words(6) for _ in range(60)]
    prompts = [f"Q: {question}\nA:" for question in questions]
    said = [
        choice["text"].strip()
        for choice in server.complete(prompts, {"decoding": "plain"}, max_tokens=1)
    ]
    usable = [pair for pair in zip(questions, said, strict=True) if pair[1].isalnum()]
    data = jsonl(
        {"question": question, "answer": text if index % 2 else "never"}
        for index, (question, text) in enumerate(usable)
    )
    widths = []
    for samples in (1, 4):
        flags = ("--temperature", 0.01, "--samples", samples, "--max-tokens", 1, "--stop", "")
        eaacd("eval", MATCH, "--data", data, "--methods", "plain", *flags, "--output", tmp_path)
        task = results(tmp_path)
        score = task["methods"][0]["accuracy"][task["metric"]]
        assert 0.2 < score["value"] < 0.8
        widths.append(score["high"] - score["low"])
    assert widths[1] > 0.9 * widths[0]


def test_a_risk_file_records_how_its_answers_were_sampled(eaacd, server, jsonl, words, tmp_path):
    letters = "bcdefghijklmnopqrstuvwxyz0123456789"
    data = jsonl({"question": words(6), "answer": list(letters)} for _ in range(150))
    flags = ("--temperature", 1.5, "--samples", 2, "--max-tokens", 1, "--stop", "")
    path = tmp_path / "risk.json"
    eaacd("tune", "--risk", MATCH, "--data", data, "--methods", "plain", *flags, "--output", path)
    model = RiskModel.load(path)
    assert (model.temperature, model.longest_answer) == (1.5, 1)
    common = ("--data", data, "--methods", "plain", "--max-tokens", 1, "--output", tmp_path)
    assert "at temperature 1.5, not 0" in eaacd("eval", MATCH, *common, "--risk-model", path).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--samples", 2), "--samples needs a --temperature above 0"),
        (("--temperature", "hot"), "not 0 or a number from 0.01 to 2"),
        (("--temperature", 1, "--methods", "endorse"), "endorse does its own sampling"),
    ],
)
def test_refusals(refusal, data, tmp_path, flags, message):
    assert message in refusal("eval", "--data", data, "--output", tmp_path, *flags)


def test_choices_are_scored_and_not_sampled(refusal, planted, tmp_path):
    arguments = ("--data", planted, "--temperature", 1, "--output", tmp_path)
    assert "--temperature needs open questions" in refusal("eval", *arguments)
