"""Rows from CSV, TSV, JSON and JSON Lines files, as people save them."""

import csv
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, NoReturn

from eaacd_vllm.cli.tables import lists
from eaacd_vllm.cli.tables.template import column_name
from eaacd_vllm.errors import UserError

_SEPARATORS = ",;\t|"
_DOCUMENT_TEXT = ("text", "page_content", "content")
_TITLE_ROWS = 30  # how far down the header may be
_JSON = re.compile(r'\s*(\[\s*[{\[\]]|\{\s*["}])')
_SURROGATE = re.compile("[\ud800-\udfff]")


class NoHeader(UserError):
    def __init__(self, message: str, headers: list[str]) -> None:
        super().__init__(message)
        self.headers = headers  # of the line that looks most like a header


@dataclass(frozen=True, slots=True)
class Record:
    where: str  # "FILE, line 7", for messages
    cells: dict[str, Any]  # by `column_name`
    headers: Collection[str] = ()  # as the file spells them
    bare_numbers: bool = False  # from a spreadsheet whose number formats cannot be read

    def refuse(self, cause: str) -> NoReturn:
        raise UserError(f"{self.where}: {cause}.")

    def __getitem__(self, column: str) -> Any:
        value = self.cells.get(column)
        if is_blank(value):
            self.refuse(f"{column!r} is {'empty' if column in self.cells else 'missing'}")
        return value

    def text(self, column: str) -> str:
        return self.as_text(self[column], column)

    def prose(self, column: str) -> str:
        """A cell for a prompt. It may be blank, or a list of paragraphs."""
        return "\n\n".join(self.paragraphs(column))

    def paragraphs(self, column: str) -> list[str]:
        """The cell's texts: those of a list, printed or not, or of a retriever's documents."""
        value = self.cells.get(column)
        written = self.written_list(value, column) if isinstance(value, str) else None
        if written is not None and all(isinstance(_text_of(each), str) for each in written):
            value = written
        parts = map(_text_of, value) if isinstance(value, list) else [value]
        return [self.as_text(part, column).strip() for part in parts if not is_blank(part)]

    def written_list(self, text: str, column: str) -> list[Any] | None:
        if (written := lists.written_list(text.strip())) and len(written) > 1 and ... in written:
            self.refuse(f"the list in {column!r} was shortened with '...'; save the file as JSON")
        return written

    def as_text(self, value: Any, what: str) -> str:
        if isinstance(value, date | Decimal):  # from Parquet
            return str(value)
        if not isinstance(value, str | int | float):
            self.refuse(f"{what!r} must be text, not {reprlib.repr(value)[:60]}")
        text = value if isinstance(value, str) else json.dumps(value)
        if not text.isascii() and _SURROGATE.search(text):
            self.refuse(f"{what!r} holds half of a Unicode surrogate pair")
        if self.bare_numbers and re.fullmatch(r"-?0\.\d+", text):
            self.refuse(f"{what!r} is {text}, which may show as a percentage; save as .xlsx or CSV")
        return text


def _text_of(document: Any) -> Any:
    keys = _DOCUMENT_TEXT if isinstance(document, dict) else ()
    return next((document[key] for key in keys if key in document), document)


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # how pandas writes an empty cell
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def parse_rows(text: str, name: str, key_columns: Collection[str]) -> list[Record]:
    """Every row that is not blank. A table's header is the first line with a key column."""
    if _JSON.match(text):
        rows = [json_row(where, value) for where, value in _json_values(text, name)]
    else:
        rows = list(_csv_rows(text, name, key_columns)) if text.strip() else []
    return filled_rows(rows, name)


def filled_rows(rows: Iterable[Record], name: str) -> list[Record]:
    if not (filled := [row for row in rows if not all(map(is_blank, row.cells.values()))]):
        raise UserError(f"{name} holds no rows.")
    return filled


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, on one line each or not, or arrays of them."""
    decoder, content = json.JSONDecoder(), re.compile(r"[^\s,\ufeff].{0,39}")
    position, line = 0, 1
    while start := content.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            if error.pos == start.start():
                raise _not_json(name, line, start[0]) from None
            # An unclosed object is only noticed on the line after it.
            at = line if error.colno == 1 else error.lineno
            raise UserError(f"{name}, line {at}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise UserError(f"{name}, line {line}: the JSON is nested too deeply.") from None
        except ValueError:
            raise UserError(f"{name}, line {line}: a number has too many digits.") from None
        if isinstance(value, list):
            yield from ((f"{name}, item {n}", entry) for n, entry in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start.start(), position)


def _not_json(name: str, number: int, line: str) -> UserError:
    return UserError(f"{name}, line {number}: {line[:40]!r} is not JSON; delete that line.")


def json_row(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected a JSON object, not {reprlib.repr(value)[:60]}.")
    return Record(where, {column_name(key): cell for key, cell in value.items()}, tuple(value))


def _find_header(lines: list[str], name: str, keys: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, the header's line number and its cells. No sniffing: prose is full of
    commas, whereas only the true separator splits the header into known names."""
    top = [(number, line) for number, line in enumerate(lines[:_TITLE_ROWS], 1) if line.strip()]
    likeliest: list[str] = []
    for number, line in top:
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            named = [cell.strip() for cell in cells if column_name(cell)]
            if len(named) > 1 and any(column_name(cell) in keys for cell in named):
                return separator, number, cells
            if len(likeliest) < 2 and len(named) > len(likeliest):
                likeliest = named
    if any(_JSON.match("\n".join(lines[number - 1 : number + 1])) for number, _ in top):
        raise _not_json(name, *top[0])  # a Markdown fence or a comment
    raise NoHeader(
        f"{name}: no header row with a {next(iter(keys))!r} column and at least one other.",
        likeliest,
    )


def _csv_rows(text: str, name: str, key_columns: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    separator, header_line, headers = _find_header(lines, name, key_columns)
    header = list(map(column_name, headers))
    if twice := [column for column, n in Counter(header).items() if column and n > 1]:
        raise UserError(f"{name}, line {header_line}: two columns are named {twice[0][:60]!r}.")
    spelled = [cell.strip() for cell in headers if column_name(cell)]
    # "a, b" in the header means that a space follows every separator, and is no part of a cell.
    spaced = f"{separator} " in lines[header_line - 1]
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
        if cells == ["```"]:  # ends a Markdown fence, whose start passed for a title
            continue
        cells += [""] * (len(header) - len(cells))
        pairs = list(zip(header, cells, strict=False))
        if any(column_name(cell[:100]) != key for key, cell in pairs):  # else a header again
            yield Record(where, {key: cell for key, cell in pairs if key}, spelled)
