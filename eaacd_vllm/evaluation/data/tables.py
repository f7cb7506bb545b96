"""Rows from CSV, TSV, JSON and JSON Lines files, as people save them."""

import bz2
import csv
import gzip
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from bs4 import UnicodeDammit

from eaacd_vllm.errors import UserError

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 30  # how far down the header may be
_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {".bz2": bz2.decompress, ".gz": gzip.decompress}


@dataclass(frozen=True)
class Record:
    where: str  # "FILE, line 7", for messages
    cells: dict[str, Any]  # by `column_name`

    def refuse(self, cause: str) -> NoReturn:
        raise UserError(f"{self.where}: {cause}.")

    def __getitem__(self, column: str) -> Any:
        value = self.cells.get(column)
        if is_blank(value):
            self.refuse(f"{column!r} is {'empty' if column in self.cells else 'missing'}")
        return value

    def text(self, column: str) -> str:
        return self.as_text(self[column], column)

    def as_text(self, value: Any, what: str) -> str:
        if not isinstance(value, str | int | float):
            self.refuse(f"{what!r} must be text, not {json.dumps(value)[:60]}")
        text = value if isinstance(value, str) else json.dumps(value)
        if re.search("[\ud800-\udfff]", text):
            self.refuse(f"{what!r} holds half of a Unicode surrogate pair")
        return text


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes an empty cell
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def column_name(header: str) -> str:
    """The same for "Correct Answer:", "correct-answer" and "correctAnswer"."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|\d)", "_", header).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_")


def read_text(path: Path) -> str:
    try:
        data = _DECOMPRESS.get(path.suffix.lower(), bytes)(path.read_bytes())
    except (OSError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}.") from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> str:
    # A byte-order mark, then these in order. Statistical detectors garble short UTF-8 files.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise UserError(f"{name} is not a text file: save it as CSV or JSON Lines, in UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def parse_rows(text: str, name: str, key_columns: Collection[str]) -> list[Record]:
    """Every row that is not blank. A table's header is the first line with a key column."""
    if re.match(r'\s*(\[\s*[{\[\]]|\{\s*["}])', text):
        rows = [json_row(where, value) for where, value in _json_values(text, name)]
    else:
        rows = list(_csv_rows(text, name, key_columns)) if text.strip() else []
    rows = [row for row in rows if not all(map(is_blank, row.cells.values()))]
    if not rows:
        raise UserError(f"{name} holds no rows.")
    return rows


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, on one line each or not, or arrays of them."""
    decoder, content = json.JSONDecoder(), re.compile(r"[^\s,\ufeff]")
    position, line = 0, 1
    while start := content.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # An unclosed object is only noticed on the line after it.
            at = line if error.colno == 1 else error.lineno
            raise UserError(f"{name}, line {at}: not valid JSON ({error.msg}).") from None
        if isinstance(value, list):
            yield from ((f"{name}, item {n}", entry) for n, entry in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start.start(), position)


def json_row(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected a JSON object, not {json.dumps(value)[:60]}.")
    return Record(where, {column_name(key): cell for key, cell in value.items()})


def _find_header(text: str, name: str, key_columns: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, the header's line number and its names. No sniffing: prose is full of
    commas, whereas only the true separator splits the header into known names."""
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_ROWS), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if sum(map(bool, names)) > 1 and any(column in key_columns for column in names):
                return separator, number, names
    raise UserError(
        f"{name}: no header row with a {next(iter(key_columns))!r} column and at least one other; "
        f"the file starts {text.lstrip().partition(chr(10))[0][:80]!r}."
    )


def _csv_rows(text: str, name: str, key_columns: Collection[str]) -> Iterator[Record]:
    separator, header_line, header = _find_header(text, name, key_columns)
    if twice := [column for column in header if column and header.count(column) > 1]:
        raise UserError(f"{name}, line {header_line}: two columns are named {twice[0]!r}.")
    lines = text.split("\n")
    # "a, b" in the header means that a space follows every separator, and is no part of a cell.
    spaced = f"{separator} " in lines[header_line - 1]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = (line + "\n" for line in lines[header_line:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        where = f"{name}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise UserError(f"{where}: a quoted cell does not end where it should.") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{where}: {len(cells)} cells under {len(header)} columns; "
                f"put quotes around text that contains {separator!r}."
            )
        if [column_name(cell[:100]) for cell in cells] != header:  # files joined end to end
            cells += [""] * (len(header) - len(cells))
            yield Record(where, {k: cell for k, cell in zip(header, cells, strict=False) if k})
