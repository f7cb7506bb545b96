"""Cells that list several answers or none, and the files in which that is ambiguous."""

import shlex
from collections.abc import Sequence
from typing import Any

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.tables.rows import Record, is_blank
from eaacd_vllm.errors import UserError

_NO_BREAK = str.maketrans("\u00a0\u2007\u202f", "   ")
_OTHER_SEPARATORS = (";", "\n", " / ", " or ", ", ")
_HABIT = 0.25  # a separator in this share of the answers is no accident
_NOT_APPLICABLE = {"n/a", "#n/a"}
_NO_ANSWER = {*_NOT_APPLICABLE, "-", "–", "—", "not applicable", "no answer", "unanswerable"}
_MAYBE_NO_ANSWER = {"na", "none", "null", "nan"}
_YES, _NO = {"yes", "y", "true", "1"}, {"no", "n", "false", "0"}


def spaced(text: str) -> str:
    return text.translate(_NO_BREAK).strip()


def listed(row: Record, column: str, separator: str | None) -> list[str]:
    """A cell's values: a list, a list written out as JSON or Python, or separated text."""
    value: Any = row.cells.get(column)
    if isinstance(value, str):
        written = row.written_list(value.translate(_NO_BREAK), column)
        text = value.translate(_NO_BREAK) if separator else value  # " or " holds spaces too
        value = text.split(separator or "|") if written is None else written
    elif isinstance(value, dict) and "text" in value:  # as SQuAD and ARC store theirs
        value = value["text"]
    values = value if isinstance(value, list) else [value]
    return [row.as_text(entry, column) for entry in values if not is_blank(entry)]


def accepted(row: Record, column: str, task: Task) -> tuple[str, ...]:
    """An open question's answers; none if it should be declined."""
    answers = tuple(map(spaced, listed(row, column, task.answer_separator)))
    stated = row.prose("answerable").casefold() if task.unanswerable else ""
    only = answers[0].casefold().rstrip(".") if len(answers) == 1 and not stated else ""
    if only in (_NO_ANSWER if task.unanswerable else _NOT_APPLICABLE):
        return ()
    if only in _MAYBE_NO_ANSWER and task.unanswerable:
        row.refuse(
            f"{answers[0]!r} could be the answer, or mean that there is none. Empty the cell, or "
            "add a column 'answerable' that says yes or no"
        )
    if stated in _YES and not answers:
        row.refuse("the answer is empty, though the row is marked as answerable")
    return () if stated in _NO else answers


def check(
    rows: Sequence[Record], cells: Sequence[Any], items: Sequence[Item], task: Task, warn: Warn
) -> None:
    """`cells` are the rows' answers as they were read. All faults go in one message."""
    faults: list[str] = []
    texts = [
        (row, item.answers[0])
        for row, cell, item in zip(rows, cells, items, strict=True)
        if len(item.answers) == 1
        and isinstance(cell, str)
        and not cell.lstrip().startswith(("[", "{"))
    ]
    answerable = sum(item.answerable for item in items)
    for separator in () if task.answer_separator else _OTHER_SEPARATORS:
        found = [(row, text) for row, text in texts if separator in text]
        habit = len(found) >= _HABIT * answerable
        if found and (habit or separator == ";"):
            flag = shlex.quote(separator.replace("\n", r"\n"))
            doubt = (
                f"{found[0][0].where}: {found[0][1][:60]!r} could be one answer or several, and "
                f"{separator!r} is in {len(found)} of {answerable} answers. Give "
                f"--answer-separator {flag} to split them, or --answer-separator '|' not to."
            )
            (faults.append if habit and separator == ";" else warn)(doubt)
            break
    empty = [row for row, item in zip(rows, items, strict=True) if not item.answerable]
    if empty and not task.unanswerable:
        faults.append(
            f"{empty[0].where}: the answer is empty, or N/A. If such questions should be declined, "
            "give --unanswerable."
        )
    if faults:
        raise UserError("\n".join(faults))
