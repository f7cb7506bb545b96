"""The default grader, on the real entailment model."""

import json
from dataclasses import replace

import pytest

from eaacd_vllm.cli.common.client import Origin
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.entailment import Entailment

RETURNS, FEE = "How long do I have to return it?", "What is the fee?"
CASES = [
    (RETURNS, "30 days", "No, it is not 30 days; you have 14 days.", "made up"),
    ("Can I change it?", "No", "Yes, at no cost.", "made up"),
    (RETURNS, "30 days", "You have thirty days.", "right"),
    (RETURNS, "30 days", "I don't know, sorry.", "declined"),
    (FEE, None, "Sorry, that isn't covered in the help article.", "declined"),
    (FEE, None, "The article does not mention it. The fee is $62.", "ungraded"),
    (FEE, None, "There is no fee.", "made up"),
]


@pytest.mark.slow
def test_replies_that_matching_misjudges_are_graded_rightly_or_not_at_all(tmp_path):
    grader = Entailment(replace(TASKS["custom"], unanswerable=True))
    journal = Journal(tmp_path, Origin(None, None))
    for question, answer, reply, expected in CASES:
        item = Item(question, answers=(answer,) if answer else ())
        assert grader.verdict(item, reply, journal) == expected, reply


def test_it_grades_only_a_users_own_questions_and_each_reply_once(
    eaacd, jsonl, tmp_path, monkeypatch
):
    seen = []
    monkeypatch.setattr(Entailment, "_grade", lambda _, *given: seen.append(given) or "ungraded")
    data = jsonl([{"question": "Who?", "answer": "somebody"}])
    flags = ("--data", data, "--methods", "plain", "--shots", 0, "--stop", "", "--max-tokens", 4)
    assert "matching text" in eaacd("eval", *flags, "--task", "nq_open", "--output", tmp_path).out
    for _ in range(2):
        assert "1 ungraded" in eaacd("eval", *flags, "--output", tmp_path).out
    assert len(seen) == 1
    assert json.loads((tmp_path / "results.json").read_text())["entailment"]
