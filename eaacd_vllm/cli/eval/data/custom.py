"""A user's own questions and answers, open or multiple choice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from string import ascii_lowercase
from typing import Any

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.eval.data import answers, cues
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.tables import layouts
from eaacd_vllm.cli.tables.columns import Columns
from eaacd_vllm.cli.tables.rows import Record, is_blank
from eaacd_vllm.cli.tables.template import column_name, placeholders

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


def in_plain_columns(rows: list[Record], task: Task, warn: Warn) -> list[Record]:
    """A column that --column names is taken as it is."""
    columns, plain = Columns(task.columns), []
    once = cache(lambda message: warn(message))  # for the whole file
    named = [*map(column_name, task.columns.values())]
    for row in rows:
        row = layouts.unnested(row, named)
        if "answer" not in task.columns or column_name(task.columns["answer"]) == "expected":
            row = layouts.from_promptfoo(row)
        if "question" not in task.columns:
            row = layouts.from_chat(row, bool(columns.candidates("answer", row.cells)), once)
            if "instruction" not in placeholders(task.template):
                row = layouts.from_alpaca(row)
        plain.append(row)
    return plain


def parse(rows: list[Record], task: Task, warn: Warn) -> list[Item]:
    columns = Columns(task.columns).preferring_filled(rows)
    columns.check(rows, warn)
    pairs = [(row, {"question": "question", "answer": "answer"} | columns.of(row)) for row in rows]
    listed = [_listed_choices(row, role, task.answer_separator) for row, role in pairs]
    if any(listed) and not all(listed):
        rows[listed.index([])].refuse("no choices, though other rows have them")
    golds = [0] * len(rows)
    if all(listed):
        golds = _golds(rows, [row.text(role["answer"]).strip() for row, role in pairs], listed)
    items: list[Item] = []
    for (row, role), choices, gold in zip(pairs, listed, golds, strict=True):
        items.append(_item(row, role, choices, gold, task))
        if len(items[-1].choices) == 1:
            row.refuse("only one choice")
        if bool(items[-1].choices) != bool(items[0].choices):
            row.refuse("open and multiple-choice questions are mixed in one file")
    if not items[0].choices:
        cells = [row.cells.get(role["answer"]) for row, role in pairs]
        answers.check(rows, cells, items, task, warn)
        return items
    # Padding around cells is an accident of saving, unless it tells right from wrong.
    if cues.padding_leaks(items):
        return items
    return [replace(item, choices=tuple(c.strip() for c in item.choices)) for item in items]


def _item(row: Record, role: dict[str, str], choices: list[str], gold: int, task: Task) -> Item:
    question = row.text(role["question"]).strip()
    wrong = [
        text
        for column in filter(_WRONG.fullmatch, row.cells)
        for text in answers.listed(row, column, task.answer_separator)
    ]
    if wrong and not choices:
        choices = [row.text(role["answer"]), *wrong]
    return Item(
        question,
        tuple(filter(None, choices)),
        gold,
        answers=() if choices else answers.accepted(row, role["answer"], task),
        passage=row.prose(role.get("passage", "")),
        id=row.prose(role.get("id", "")),
    )


def _listed_choices(row: Record, role: dict[str, str], separator: str | None) -> list[str]:
    """Blank ones stay in place, so that the letters of those after them still match."""
    for column in _CHOICE_LIST:
        if isinstance(lettered := row.cells.get(column), dict) and "text" not in lettered:
            return [row.as_text(lettered[letter], column) for letter in sorted(lettered)]
        if column in row.cells:
            return answers.listed(row, column, separator)
    others = (key for key in row.cells if key not in role.values())
    labels = {m[m.lastindex or 0]: key for key in others if (m := _CHOICE.fullmatch(key))}
    if len(labels) < 2:
        return []
    columns = [labels[label] for label in sorted(labels, key=lambda s: s.rjust(9))]
    choices = ["" if is_blank(row.cells[column]) else row.text(column) for column in columns]
    return choices if any(choices) else []


def _golds(rows: list[Record], keys: list[str], listed: list[list[str]]) -> list[int]:
    """Each row's right choice. One way of naming it must fit the whole file, and only one may."""
    picks = {
        way: [_pick(a, choices, labels(choices)) for a, choices in zip(keys, listed, strict=True)]
        for way, labels in _LABELS.items()
    }
    best = min(picks, key=lambda way: picks[way].count(_NO_MATCH))
    if _NO_MATCH in picks[best]:
        at = picks[best].index(_NO_MATCH)
        rows[at].refuse(f"the answer {keys[at][:60]!r} is not {best}")
    for way, other in picks.items():
        if _NO_MATCH not in other and other != picks[best]:
            at = next(i for i, gold in enumerate(other) if gold != picks[best][i])
            rows[at].refuse(
                f"the answer {keys[at]!r} could be {best} or {way}; "
                "name the right choices in another way, such as by letter"
            )
    return picks[best]


def _pick(answer: str, choices: list[str], labels: Sequence[Any]) -> int:
    """The index, among the choices that are not blank, of the one that `answer` labels."""
    names = [str(label).strip() for label, choice in zip(labels, choices, strict=False) if choice]
    if answer in names:
        return names.index(answer)
    answer, *names = (answers.spaced(text).casefold().strip("().") for text in (answer, *names))
    return names.index(answer) if answer in names else _NO_MATCH
