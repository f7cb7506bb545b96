import random

import pytest

from eaacd_vllm.cli.eval.data.cues import normalise
from eaacd_vllm.cli.eval.data.dataset import NORMALISED, load
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS

CUES = {
    "a space before punctuation": lambda text: text.replace(".", " ."),
    "whitespace at the start or end": lambda text: text + " ",
    "doubled or unusual whitespace": lambda text: text.replace(" ", "\u00a0"),
    "an invisible character": lambda text: "\u200b" + text,
    "a marker such as * or (correct)": lambda text: text + " *",
    "enclosing quotes or brackets": lambda text: f'"{text}"',
    "closing punctuation": lambda text: text.rstrip("."),
    "typographic quotes or dashes": lambda text: text.replace("'", "’"),
    "capitals throughout": str.upper,
    "a lower-case first letter": str.lower,
}
CHOICE = "It's this one."


def items(mark, marked, n=60):
    return [
        Item(f"q{i}", tuple(mark(CHOICE) if marked(i, c) else CHOICE for c in range(4)), i % 4)
        for i in range(n)
    ]


@pytest.mark.parametrize("name", CUES)
@pytest.mark.parametrize("on_right", [True, False])
def test_a_cue_is_named_and_removed(name, on_right):
    clean, found = normalise(items(CUES[name], lambda i, c: (c == i % 4) == on_right))
    assert found[0].name == name
    assert all(len(set(item.choices)) == 1 for item in clean)


@pytest.mark.parametrize("name", CUES)
def test_untidiness_that_says_nothing_is_left_alone(name):
    coin = random.Random(0)
    untidy = items(CUES[name], lambda i, c: coin.random() < 0.3, n=400)
    assert normalise(untidy) == (untidy, [])


def test_the_whole_file_is_checked_whatever_the_limit(jsonl):
    path = jsonl({"question": f"q{i}", "correct": "p ", "wrong": ["q", "r"]} for i in range(30))
    data = load(TASKS["custom"], path, limit=1)
    assert [str(cue) for cue in data.cues] == [
        "whitespace at the start or end, in 30 of 30 right choices and 0 of 60 wrong ones"
    ]
    assert data.items[0].choices[0] == "p "
    assert data.variants[NORMALISED][0].choices[0] == "p"
