import pytest

from eaacd_vllm.evaluation.data.item import Item
from eaacd_vllm.evaluation.data.tasks import TASKS
from eaacd_vllm.evaluation.run.asker import Reply, Score
from eaacd_vllm.evaluation.run.grading import contains, grade_answer, grade_choices
from eaacd_vllm.evaluation.run.scoring import CUT_OFF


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
