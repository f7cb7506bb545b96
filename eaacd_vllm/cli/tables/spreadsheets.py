"""A spreadsheet's cells as it shows them: 15%, and not the 0.15 that it stores."""

import re
import warnings
from contextlib import closing
from datetime import time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

import openpyxl
from python_calamine import CalamineWorkbook

from eaacd_vllm.errors import UserError

_TEXT = r'(?:"[^"]*"|\\.|[^"\\#0?@])*'
_NUMBER_FORMAT = re.compile(rf"({_TEXT})([#0,]*[#0])(?:\.(0*)(#*))?({_TEXT})")
_HIDDEN = re.compile(r"\[\$([^]-]*)[^]]*]|\[[^]]*]|[_*].")  # a currency, a colour or padding
_QUOTED = re.compile(r'"([^"]*)"|\\(.)')
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def has_formats(path: Path) -> bool:
    """Calamine reads every kind of spreadsheet, but only openpyxl gives number formats."""
    return path.suffix.lower() in (".xlsx", ".xlsm")


def as_shown(path: Path) -> dict[str, list[list[Any]]]:
    """The sheets that are not empty, by name. A date is always written as 2024-02-01."""
    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {
            name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            for name in book.sheet_names
        }
        formats = _number_formats(path) if has_formats(path) else {}
    except Exception as error:  # the archive, XML and each library raise their own
        raise UserError(f"Cannot read {path} as a spreadsheet: {error}") from None
    return {
        name: [
            [_shown(cell, formats.get((name, r, c), "")) for c, cell in enumerate(row, 1)]
            for r, row in enumerate(rows, 1)
        ]
        for name, rows in sheets.items()
        if rows
    }


def _number_formats(path: Path) -> dict[tuple[str, int, int], str]:
    with (
        warnings.catch_warnings(action="ignore"),  # of features that it would not save again
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        for sheet in book:
            sheet.reset_dimensions()  # some programs write wrong ones
        return {
            (sheet.title, cell.row, cell.column): cell.number_format
            for sheet in book
            for row in sheet.iter_rows()
            for cell in row
            if isinstance(cell.value, int | float)
        }


def _shown(cell: Any, code: str) -> Any:
    if isinstance(cell, time) and not cell.second:
        return cell.isoformat("minutes")
    if type(cell) not in (int, float):
        return cell
    code = _HIDDEN.sub(lambda found: f'"{found[1] or ""}"', code).partition(";")[0]
    if not (parts := _NUMBER_FORMAT.fullmatch(code)):
        return f"{cell:.15g}"  # a spreadsheet's 14 is 14.0
    before, whole, fixed, optional, after = parts.groups("")
    number = Decimal(f"{abs(cell):.15g}") * (100 if "%" in _QUOTED.sub("", code) else 1)
    number = number.quantize(Decimal(10) ** -len(fixed + optional), context=_ROUNDING)
    units, _, decimals = format(number, ",f" if "," in whole else "f").partition(".")
    digits = f"{units.zfill(whole.count('0'))}.{decimals.rstrip('0').ljust(len(fixed), '0')}"
    before, after = (_QUOTED.sub(r"\1\2", text) for text in (before, after))
    return f"{'-' * (cell < 0)}{before}{digits.removesuffix('.')}{after}".strip()
