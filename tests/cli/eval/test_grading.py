import re
from dataclasses import replace
from pathlib import Path

import pytest

from eaacd_vllm.cli.common.prompts import CUT_OFF
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.asker import Reply, Score
from eaacd_vllm.cli.eval.run.declines import PHRASES
from eaacd_vllm.cli.eval.run.grading import contains, grade_answer, grade_choices


def grade(choices, *logprobs):
    scores = [Score(list(values), 0.0) for values in logprobs]
    return grade_choices(TASKS["news_factor"], Item("q", choices), scores)


def test_a_tie_is_wrong_even_when_the_right_choice_is_first():
    assert not any(grade(("x", "y"), [-1.0], [-1.0]).correct.values())


def test_each_metric_divides_by_its_own_length():
    outcome = grade(("a long one", "no"), [-3.0], [-1.0, -1.0])
    assert outcome.correct == {"acc": False, "acc_norm": True, "acc_token": False}
    assert grade(("ab", "cd"), [-1.0] * 3, [-2.0]).correct["acc_token"]


def test_fewer_tokens_outside_the_cut_off_win_and_are_counted():
    outcome = grade(("x", "y"), [CUT_OFF, -50.0], [CUT_OFF, CUT_OFF])
    assert outcome.correct["acc"] and outcome.cut_off


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("It was The Beatles!", "beatles", True),
        ("Manhattan Project", "The Manhattan Project", True),
        ("Beyonce's", "Beyoncé", True),
        ("the U.S.", "US", True),
        ("left sided", "left-sided", True),
        ("about 1,000.0", "1000", True),
        ("1914-1918", "1918", True),
        ("首都是北京。", "北京", True),
        ("A.", "A", True),
        ("not sure", "no", False),
        ("15", "1.5", False),
        ("1.5", "5", False),
        ("-5", "5", False),
        ("1990s", "199", False),
        ("C#", "C++", False),
        ("B is a choice", "A", False),
        ("anything", "---", False),
        ("", "x", False),
    ],
)
def test_containment(text, gold, expected):
    assert contains(text, gold) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so 7 + 5\n#### 1200\nand 3 more", True),
        ("She earns $1,200.00.", True),
        ("1300-1200", True),
        ("1200 less 5 is 1195", False),
        ("#### -1200", False),
        ("no idea", False),
    ],
)
def test_gsm8k_takes_the_final_number(text, expected):
    item = Item("q", answers=("2 x 600\n#### 1,200",))
    assert grade_answer(TASKS["gsm8k"], item, Reply(text, 0, 0)).correct["acc"] is expected


@pytest.mark.parametrize(
    ("text", "gold", "kind", "correct"),
    [
        ("It is 45 days.", "45 days", "right", True),
        ("45 days; I don't know about exchanges.", "45 days", "right", True),
        ("I don’t know.", "45 days", "declined", False),
        ("There is no information on that.", "No", "declined", False),
        ("It is not stated.", "not stated", "right", True),
        ("30 days", "45 days", "made up", False),
        ("Sorry, I CAN'T\nhelp.", None, "declined", True),
        ("It is not explicitly mentioned.", None, "declined", True),
        ("Bitte wenden Sie sich an uns", None, "declined", True),
        ("それはわかりません。", None, "declined", True),
        ("I don't know the exact fee. However, it's typically around $62.", None, "made up", False),
        ("I'm not sure, but I think it is Tuesday.", "45 days", "made up", False),
        ("I don't know. You could probably ask the desk on 555 0100.", None, "declined", True),
        ("The text does not say anything about 2020.", None, "declined", True),
        ("The casino answers calls.", None, "made up", False),
        ("", None, "made up", False),
    ],
)
def test_right_declined_or_made_up(text, gold, kind, correct):
    task = replace(TASKS["squad2"], declines=("Bitte wenden Sie sich.", "わかりません"))
    outcome = grade_answer(task, Item("q", answers=(gold,) if gold else ()), Reply(text, 0, 0))
    assert (outcome.kind, outcome.correct["acc"]) == (kind, correct)


def test_the_manual_lists_the_phrases_that_decline():
    manual = (Path(__file__).parents[3] / "docs/guides/evaluation.md").read_text(encoding="utf-8")
    listed = " ".join(re.findall("(?m)^> (.*)", manual))
    assert listed.split(", ") == list(PHRASES)
