"""A user's own questions and answers, open or multiple choice."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

from eaacd_vllm.evaluation.data import cues
from eaacd_vllm.evaluation.data.item import Item
from eaacd_vllm.evaluation.data.tables import Record, is_blank

QUESTION = ("question", "questions", "prompt", "query", "input", "problem", "q")
_ANSWER = (
    *("answer", "answers", "correct_answer", "correct_answers", "answer_key", "correct"),
    *("best_answer", "expected_answer", "expected", "target", "gold", "label", "reference"),
    *("output", "a"),
)
_CHOICE_LIST = ("choices", "options")
_CHOICE = re.compile(r"(?:choice|option)_?(\d+|[a-z])|answer_([a-z])|([a-h])")
_WRONG = re.compile(r"(wrong|incorrect|distractor)s?(_answers?)?(_\d+)?")
_LABELS: dict[str, Callable[[list[str]], Sequence[Any]]] = {
    "the text of a choice": lambda choices: choices,
    "the letter of a choice": lambda _: ascii_lowercase,
    "a position counted from 0": lambda choices: range(len(choices)),
    "a position counted from 1": lambda choices: range(1, len(choices) + 1),
}
_NO_MATCH = -1


def parse(rows: list[Record]) -> list[Item]:
    listed = [_listed_choices(row) for row in rows]
    if any(listed) and not all(listed):
        rows[listed.index([])].refuse("no choices, though other rows have them")
    golds = _golds(rows, listed) if all(listed) else [0] * len(rows)
    items: list[Item] = []
    for row, choices, gold in zip(rows, listed, golds, strict=True):
        question = row.text(_column(row, QUESTION)).strip()
        wrong = [text for key in row.cells if _WRONG.fullmatch(key) for text in _texts(row, key)]
        if choices:
            item = Item(question, tuple(filter(None, choices)), gold)
        elif wrong:
            item = Item(question, (row.text(_column(row, _ANSWER)), *wrong))
        else:
            answers = _texts(row, _column(row, _ANSWER)) or row.refuse("the answer is empty")
            item = Item(question, answers=tuple(answer.strip() for answer in answers))
        if len(item.choices) == 1:
            row.refuse("only one choice")
        if items and bool(item.choices) != bool(items[0].choices):
            row.refuse("open and multiple-choice questions are mixed in one file")
        items.append(item)
    # Padding around cells is an accident of saving, unless it tells right from wrong.
    if cues.padding_leaks(items):
        return items
    return [replace(item, choices=tuple(c.strip() for c in item.choices)) for item in items]


def _column(row: Record, names: Sequence[str]) -> str:
    # "a" is short for "answer" only where it is not the first of the choices a, b, ...
    present = [n for n in names if n in row.cells and not (n == "a" and "b" in row.cells)]
    if not present:
        row.refuse(f"no {names[0]!r} column among {', '.join(row.cells)[:200]}")
    return present[0]


def _texts(row: Record, column: str) -> list[str]:
    """A cell's values: a list, a list written out as JSON or Python, or text split at "|"."""
    value: Any = row.cells[column]
    if isinstance(value, str):
        value = _written_list(value.strip()) or value.split("|")
    elif isinstance(value, dict) and "text" in value:  # as SQuAD and ARC store theirs
        value = value["text"]
    values = value if isinstance(value, list) else [value]
    return [row.as_text(entry, column) for entry in values if not is_blank(entry)]


def _written_list(text: str) -> list[Any] | None:
    if text.startswith("[") and text.endswith("]"):
        for load in (json.loads, ast.literal_eval):
            try:
                return list(load(text))
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
    return None


def _listed_choices(row: Record) -> list[str]:
    """Blank ones stay in place, so that the letters of those after them still match."""
    for column in _CHOICE_LIST:
        if isinstance(lettered := row.cells.get(column), dict) and "text" not in lettered:
            return [row.as_text(lettered[letter], column) for letter in sorted(lettered)]
        if column in row.cells:
            return _texts(row, column)
    labels = {m[m.lastindex or 0]: key for key in row.cells if (m := _CHOICE.fullmatch(key))}
    if len(labels) < 2:
        return []
    columns = [labels[label] for label in sorted(labels, key=lambda s: s.rjust(9))]
    choices = ["" if is_blank(row.cells[column]) else row.text(column) for column in columns]
    return choices if any(choices) else []


def _golds(rows: list[Record], listed: list[list[str]]) -> list[int]:
    """Each row's right choice. One way of naming it must fit the whole file, and only one may."""
    answers = [row.text(_column(row, _ANSWER)).strip() for row in rows]
    picks = {
        way: [
            _pick(a, choices, labels(choices)) for a, choices in zip(answers, listed, strict=True)
        ]
        for way, labels in _LABELS.items()
    }
    best = min(picks, key=lambda way: picks[way].count(_NO_MATCH))
    if _NO_MATCH in picks[best]:
        at = picks[best].index(_NO_MATCH)
        rows[at].refuse(f"the answer {answers[at][:60]!r} is not {best}")
    for way, other in picks.items():
        if _NO_MATCH not in other and other != picks[best]:
            at = next(i for i, gold in enumerate(other) if gold != picks[best][i])
            rows[at].refuse(
                f"the answer {answers[at]!r} could be {best} or {way}; "
                "name the right choices in another way, such as by letter"
            )
    return picks[best]


def _pick(answer: str, choices: list[str], labels: Sequence[Any]) -> int:
    """The index, among the choices that are not blank, of the one that `answer` labels."""
    names = [str(label).strip() for label, choice in zip(labels, choices, strict=False) if choice]
    if answer in names:
        return names.index(answer)
    answer, *names = (text.casefold().strip("().") for text in (answer, *names))
    return names.index(answer) if answer in names else _NO_MATCH
