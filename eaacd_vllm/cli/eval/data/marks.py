"""A person's marks, read back from an `items.csv`. They belong to a reply, not to a method."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args

from eaacd_vllm.cli.eval.data.item import Item, digest
from eaacd_vllm.cli.tables import files, tables
from eaacd_vllm.cli.tables.tables import Record
from eaacd_vllm.errors import UserError

VERSION = 1
Mark = Literal["right", "wrong", "declined", "made up"]
Marks = Mapping[str, Mark]  # by `reply_digest`

SPELLINGS: dict[str, Mark] = {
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
    try:
        rows = files.read_rows(path, ("your_mark",), None, warn=lambda _: None)
    except tables.NoHeader:
        rows = []
    if not rows or not {"key", "your_mark"} <= rows[0].cells.keys():
        raise UserError(
            f"{path} lacks the columns 'key' and 'your mark', so it is not an items.csv of eaacd's."
        )
    return rows


def marks_in(rows: list[Record], spellings: Mapping[str, Mark] = SPELLINGS) -> Marks:
    found: dict[str, tuple[Mark, Record]] = {}
    for row in rows:
        if (version := row.prose("version").removesuffix(".0")) not in ("", str(VERSION)):
            row.refuse(f"this release reads version {VERSION}, not {version[:20]!r}")
        key, outcome = row.prose("key"), _mark(row, "outcome", SPELLINGS)
        typed_over = outcome if key and outcome and outcome[0] != key[0] else None
        if mark := typed_over or _mark(row, "your_mark", spellings):
            other, where = found.setdefault(row.text("key").strip()[1:], (mark, row))
            if (other == "right") != (mark == "right"):
                row.refuse(f"marked {mark}, but the same reply is marked {other} at {where.where}")
    return {key: mark for key, (mark, _) in found.items()}


def _mark(row: Record, column: str, spellings: Mapping[str, Mark]) -> Mark | None:
    written = " ".join(row.prose(column).casefold().split()).removesuffix(".0").rstrip(".")
    if written and written not in spellings:
        first = {mark: spelling for spelling, mark in [*spellings.items()][::-1]}
        *others, last = (first[mark] for mark in get_args(Mark) if mark in first)
        row.refuse(f"a mark is {', '.join(others)} or {last}, not {written[:40]!r}")
    return spellings.get(written)
