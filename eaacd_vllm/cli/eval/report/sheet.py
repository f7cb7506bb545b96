"""`items.csv`: every reply, for a spreadsheet, with a column for a person's marks."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from eaacd_vllm.cli.common.warning import Warn
from eaacd_vllm.cli.eval.data import marks
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.marks import Mark, Marks
from eaacd_vllm.cli.eval.report.results import TaskResult
from eaacd_vllm.cli.tables.template import column_name
from eaacd_vllm.errors import UserError

NAME = "items.csv"
HEADERS = (
    *("id", "question", "expected", "method", "reply", "outcome", "your mark", "correct"),
    *("cut off", "answerable", "confidence", "risk", "passage", "task", "key", "version"),
)
_LONGEST_CELL = 32_000  # Excel holds 32,767 characters
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_KEPT_NUMBER = re.compile(r"0|[1-9]\d{0,10}")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CONVERTED = re.compile(rf"(?=.*\d)(?:[\d\s.,:/e+%$€£()-]|{_MONTH}|[ap]m)+", re.IGNORECASE)


def visible(text: str) -> str:
    """With control characters spelled out. Other spaces and joiners are part of the text."""
    return _UNSEEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_text(text: str) -> str:
    """An apostrophe stops a spreadsheet from running "=1+1", or reading "007" and "3/4" as 7 and
    a date."""
    text = visible(text)
    converted = len(text) < 40 and _CONVERTED.fullmatch(text) and not _KEPT_NUMBER.fullmatch(text)
    text = f"'{text}" if converted or _FORMULA.match(text) else text
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"


def expected(item: Item) -> str:
    return item.solution if item.choices else " | ".join(item.answers)


def _rows(task: TaskResult) -> Iterator[list[object]]:
    for item, replies in task.by_item():
        for method, reply in replies.items():
            assert reply.outcome
            texts = (reply.id, item.question, expected(item), method, reply.answer, reply.outcome)
            flags = (reply.correct[task.metric], reply.cut, item.answerable)
            yield [
                *map(as_text, texts),
                reply.mark,
                *({True: "yes", False: "no", None: ""}[flag] for flag in flags),
                *(None if x is None else round(x, 4) for x in (reply.confidence, reply.risk)),
                as_text(item.passage),
                task.title,
                marks.sheet_key(item, reply.answer, reply.outcome),
                marks.VERSION,
            ]


def load_marks(
    folder: Path, others: Path | None, spellings: Mapping[str, Mark] = marks.SPELLINGS
) -> Marks:
    """Those in the sheet that this run will replace, then those of `--marks`."""
    found: Marks = {}
    if (folder / NAME).is_file():
        try:
            found = marks.marks_in(marks.rows_of(folder / NAME), spellings)
        except UserError as error:
            raise UserError(f"{error} Mend or move it, or choose another --output.") from None
    return {**found, **marks.marks_in(marks.rows_of(others), spellings)} if others else found


def write(tasks: Sequence[TaskResult], folder: Path, warn: Warn) -> None:
    write_rows(HEADERS, (row for task in tasks for row in _rows(task)), folder, warn)


def write_rows(
    headers: Sequence[str], rows: Iterable[Sequence[object]], folder: Path, warn: Warn
) -> None:
    sheet, path = io.StringIO(), folder / NAME
    csv.writer(sheet, quoting=csv.QUOTE_NONNUMERIC).writerows(chain([headers], rows))
    content = sheet.getvalue().encode("utf-8-sig")  # without the mark, Excel assumes a code page
    if path.is_file() and path.read_bytes() != content and _was_edited(path, headers):
        names = (folder / f"items-marked-{number}.csv" for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        warn(f"The {NAME} that had marks or notes in it is kept as {kept.name}.")
    path.write_bytes(content)


def _was_edited(path: Path, headers: Sequence[str]) -> bool:
    try:
        rows = marks.rows_of(path)
        added = rows[0].cells.keys() - set(map(column_name, headers))
        return bool(added or any(row.prose("your_mark") for row in rows) or marks.marks_in(rows))
    except UserError:
        return True  # while the run went on
