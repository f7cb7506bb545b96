"""A file's rows, whether it is text, a spreadsheet or Parquet."""

import csv
import io
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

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
    from eaacd_vllm.cli.tables import spreadsheets

    found, refusal = {}, UserError(f"{path} holds no rows.")
    for name, cells in reversed(spreadsheets.as_shown(path).items()):
        csv.writer(content := io.StringIO(), lineterminator="\n").writerows(cells)
        try:
            found[name] = parse_rows(content.getvalue(), f"{path}, {name}", key_columns)
        except NoHeader as error:
            refusal = error
    if len(found) > 1:
        names = " and ".join(map(repr, reversed(found)))
        raise UserError(f"{path} has such rows in the sheets {names}: save one of them alone.")
    if not found:
        raise refusal
    (rows,) = found.values()
    return [replace(row, bare_numbers=not spreadsheets.has_formats(path)) for row in rows]
