"""A file's rows, whether it is text, a spreadsheet or Parquet."""

import csv
import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

from eaacd_vllm.cli.common.files import read_text
from eaacd_vllm.cli.tables.rows import NoHeader, Record, filled_rows, json_row, parse_rows
from eaacd_vllm.errors import UserError

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_text(path: Path) -> bool:
    return path.suffix.lower() not in (*_SPREADSHEETS, ".parquet")


def read_rows(
    path: Path, key_columns: Collection[str], encoding: str | None = None, errors: str = "strict"
) -> list[Record]:
    """A table's header is its first line with one of the `key_columns`."""
    if is_text(path):
        return parse_rows(read_text(path, encoding, errors=errors), str(path), key_columns)
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    return _spreadsheet_rows(path, key_columns)


def _parquet_rows(path: Path) -> list[Record]:
    from pyarrow import ArrowException, parquet

    try:
        values = parquet.read_table(path).to_pylist()
    except (OSError, ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None
    rows = (json_row(f"{path}, row {n}", row) for n, row in enumerate(values, 1))
    return filled_rows(rows, str(path))


def _spreadsheet_rows(path: Path, key_columns: Collection[str]) -> list[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {
            name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
    except (OSError, CalamineError) as error:
        raise UserError(f"Cannot read {path} as a spreadsheet: {error}") from None
    found, refusal = {}, UserError(f"{path} holds no rows.")
    for name, cells in reversed([sheet for sheet in sheets.items() if sheet[1]]):
        csv.writer(content := io.StringIO(), lineterminator="\n").writerows(
            map(_as_shown, row) for row in cells
        )
        try:
            found[name] = parse_rows(content.getvalue(), f"{path}, {name}", key_columns)
        except NoHeader as error:
            refusal = error
    if len(found) > 1:
        names = " and ".join(map(repr, reversed(found)))
        raise UserError(f"{path} has such rows in the sheets {names}: save one of them alone.")
    if not found:
        raise refusal
    return next(iter(found.values()))


def _as_shown(cell: Any) -> Any:
    return f"{cell:.15g}" if isinstance(cell, float) else cell  # a spreadsheet's 14 is 14.0
