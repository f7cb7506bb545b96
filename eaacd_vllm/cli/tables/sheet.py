"""`items.csv`: replies for a spreadsheet, and the marks that a person types beside them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Literal, get_args

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.pages import visible
from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables.formats import read_rows
from eaacd_vllm.cli.tables.rows import NoHeader, Record
from eaacd_vllm.cli.tables.template import column_name
from eaacd_vllm.errors import UserError

NAME = "items.csv"
VERSION = 1
Grade = Literal["right", "wrong", "declined", "made up"]
NO_GRADE = ("ungraded", "too long")  # outcomes that are no grade
Marks = Mapping[str, Grade]  # a person's grades, by the reply's key

SPELLINGS: dict[str, Grade] = {
    **dict.fromkeys(("right", "correct", "yes", "y", "true", "1"), "right"),
    **dict.fromkeys(("wrong", "incorrect", "no", "n", "false", "0"), "wrong"),
    **dict.fromkeys(("made up", "made-up", "made_up"), "made up"),
    "declined": "declined",
}
_LONGEST_CELL = 32_000  # Excel holds 32,767 characters
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_KEPT_NUMBER = re.compile(r"0|[1-9]\d{0,10}")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(rf"(?=.*\d)(?:[\d\s.,:/e+%$€£()-]|{_MONTH}|[ap]m)+", re.IGNORECASE)


def as_text(text: str) -> str:
    """An apostrophe stops a spreadsheet from running "=1+1", or reading "007" and "3/4" as 7 and
    a date."""
    text = visible(text)
    converted = len(text) < 40 and _CONVERTED.fullmatch(text) and not _KEPT_NUMBER.fullmatch(text)
    text = f"'{text}" if converted or _FORMULA.match(text) else text
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"


def rows_of(path: Path) -> list[Record]:
    # Keys and marks are ASCII, so it does not matter how a spreadsheet saved the rest.
    try:
        rows = read_rows(path, ("your_mark",), errors="replace")
    except NoHeader:
        rows = []
    if not rows or not {"key", "your_mark"} <= rows[0].cells.keys():
        raise UserError(
            f"{path} lacks the columns 'key' and 'your mark', so it is not an items.csv of eaacd's."
        )
    return rows


def marks_in(rows: list[Record], spellings: Mapping[str, Grade] = SPELLINGS) -> Marks:
    found: dict[str, tuple[Grade, Record]] = {}
    for row in rows:
        if (version := row.prose("version").removesuffix(".0")) not in ("", str(VERSION)):
            row.refuse(f"this release reads version {VERSION}, not {version[:20]!r}")
        key, outcome = row.prose("key"), _mark(row, "outcome", SPELLINGS)
        typed_over = outcome if key and outcome and outcome[0] != key[0] else None
        mark = typed_over or _mark(row, "your_mark", spellings)
        if not mark and _is_correct_edited(row, outcome):
            row.refuse("'correct' was typed over, and a mark belongs under 'your mark'")
        if mark:
            other, where = found.setdefault(row.text("key").strip()[1:], (mark, row))
            if (other == "right") != (mark == "right"):
                row.refuse(f"marked {mark}, but the same reply is marked {other} at {where.where}")
    return {key: mark for key, (mark, _) in found.items()}


def _is_correct_edited(row: Record, outcome: Grade | None) -> bool:
    """That column of an evaluation's sheet is next to the one for marks."""
    if "outcome" not in row.cells:
        return False
    declined = "yes" if row.prose("answerable").casefold() == "no" else "no"
    expected = {"right": "yes", "declined": declined, None: ""}.get(outcome, "no")
    return row.prose("correct").casefold() not in ("", expected)


def _mark(row: Record, column: str, spellings: Mapping[str, Grade]) -> Grade | None:
    written = " ".join(row.prose(column).casefold().split()).removesuffix(".0").rstrip(".")
    if written and written not in (*spellings, *(NO_GRADE if column == "outcome" else ())):
        first = {mark: spelling for spelling, mark in [*spellings.items()][::-1]}
        *others, last = (first[mark] for mark in get_args(Grade) if mark in first)
        row.refuse(f"a mark is {', '.join(others)} or {last}, not {written[:40]!r}")
    return spellings.get(written)


def set_aside(folder: Path) -> list[Path]:
    """The sheets with marks or notes that earlier runs replaced, oldest first."""
    return sorted(folder.glob("items-marked-*.csv"), key=lambda path: (len(path.name), path.name))


def load_marks(folder: Path, others: Path | None = None) -> Marks:
    """An evaluation's. The latest sheet that lists a reply says how it is marked, so a mark
    outlives a run that left its reply out. Those of `--marks` come last."""
    found: dict[str, Grade] = {}
    for path in filter(Path.is_file, [*set_aside(folder), folder / NAME]):
        try:
            marks = marks_in(rows := rows_of(path))
        except UserError as error:
            if path.name != NAME:
                continue  # it may have been set aside because it cannot be read
            raise UserError(f"{error} Mend or move it, or choose another --output.") from None
        for row in rows:
            found.pop(row.prose("key")[1:], None)
        found |= marks
    return {**found, **marks_in(rows_of(others))} if others else found


def write_rows(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    folder: Path,
    warn: Warn,
    is_stored: Callable[[list[Record]], bool] = lambda rows: False,
) -> None:
    """A sheet with marks is set aside first, unless `is_stored` says that they are all safe."""
    sheet, path = io.StringIO(), folder / NAME
    csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC).writerows(chain([headers], rows))
    content = sheet.getvalue().encode("utf-8-sig")  # or Excel assumes a code page
    if path.is_file() and path.read_bytes() != content and _was_edited(path, headers, is_stored):
        names = (folder / f"items-marked-{number}.csv" for number in count(1))
        kept = next(name for name in names if not name.exists())
        files.write(kept, path.read_bytes())
        warn(f"The {NAME} that had marks or notes in it is kept as {kept.name}.")
    files.write(path, content)


def _was_edited(
    path: Path, headers: Sequence[str], is_stored: Callable[[list[Record]], bool]
) -> bool:
    try:
        rows = rows_of(path)
        added = rows[0].cells.keys() - set(map(column_name, headers))
        if added or is_stored(rows):
            return bool(added)
        return any(row.prose("your_mark") for row in rows) or bool(marks_in(rows))
    except UserError:
        return True  # it was changed while the run went on
