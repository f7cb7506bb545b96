"""A person's marks, read back from an `items.csv`. They belong to a reply, not to a method."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data import tables, text
from eaacd_vllm.evaluation.data.item import Item, digest
from eaacd_vllm.evaluation.data.tables import Record

VERSION = 1
Mark = Literal["right", "wrong", "declined", "made up"]
Marks = Mapping[str, Mark]  # by `reply_digest`

_SPELLINGS: dict[str, Mark] = {
    **dict.fromkeys(("right", "correct", "yes", "y", "true", "1"), "right"),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0"), "wrong"),
    **dict.fromkeys(("made up", "made-up", "made_up"), "made up"),
    "declined": "declined",
}


def reply_digest(item: Item, reply: str) -> str:
    return digest(json.dumps([item.question, item.passage, item.cells, item.choices, reply]))


def sheet_key(item: Item, reply: str, outcome: Mark) -> str:
    """Its first letter shows whether the outcome beside it was typed over, and keeps a
    spreadsheet from taking it for a number."""
    return outcome[0] + reply_digest(item, reply)


def rows_of(path: Path) -> list[Record]:
    # Keys and marks are ASCII, so it does not matter how a spreadsheet saved the rest.
    content = text.read_text(path, None, warn=lambda _: None)
    try:
        rows = tables.parse_rows(content, str(path), ("your_mark",))
    except tables.NoHeader:
        rows = []
    if not rows or not {"key", "your_mark"} <= rows[0].cells.keys():
        raise UserError(
            f"{path} lacks the columns 'key' and 'your mark', so it is not an items.csv of eaacd's."
        )
    return rows


def marks_in(rows: list[Record]) -> Marks:
    found: dict[str, tuple[Mark, Record]] = {}
    for row in rows:
        if (version := row.prose("version").removesuffix(".0")) not in ("", str(VERSION)):
            row.refuse(f"this release reads version {VERSION}, not {version[:20]!r}")
        key, outcome = row.prose("key"), _mark(row, "outcome")
        typed_over = outcome if key and outcome and outcome[0] != key[0] else None
        if mark := typed_over or _mark(row, "your_mark"):
            other, where = found.setdefault(row.text("key").strip()[1:], (mark, row))
            if (other == "right") != (mark == "right"):
                row.refuse(f"marked {mark}, but the same reply is marked {other} at {where.where}")
    return {key: mark for key, (mark, _) in found.items()}


def _mark(row: Record, column: str) -> Mark | None:
    written = " ".join(row.prose(column).casefold().split()).removesuffix(".0").rstrip(".")
    if written and written not in _SPELLINGS:
        row.refuse(f"a mark is right, wrong, declined or made up, not {written[:40]!r}")
    return _SPELLINGS.get(written)
