"""A file's bytes as text."""

import bz2
import gzip
import logging
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from eaacd_vllm.cli.common.warning import Warn
from eaacd_vllm.errors import UserError

MAX_BYTES = 512 * 2**20  # once unpacked
_ADVICE = (
    "name the right one with --encoding, such as cp1251 or shift_jis; --encoding utf-8 finds a "
    "stray byte"
)
_OPENERS: dict[str, Callable[..., Any]] = {".bz2": bz2.open, ".gz": gzip.open}

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # its warning names no file, as ours does


def read_text(path: Path, encoding: str | None, warn: Warn, advice: str = _ADVICE) -> str:
    too_large = UserError(f"{path} holds over {MAX_BYTES // 2**20} MiB: give a part of it.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}.") from None
    if len(data) > MAX_BYTES:
        raise too_large
    return decode(data, str(path), encoding, warn, advice)


def decode(data: bytes, name: str, encoding: str | None, warn: Warn, advice: str = _ADVICE) -> str:
    if encoding:
        try:
            return _lines(data.decode(encoding).removeprefix("\ufeff"), name)
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise UserError(f"{name}, line {line}: not valid {encoding}; see --encoding.") from None
    # A byte-order mark, then these in order. Statistical detectors garble short UTF-8 files.
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, assumed = _lines(found.unicode_markup, name), found.original_encoding or "utf"
    if not assumed.startswith("utf") or found.contains_replacement_characters:
        lines = enumerate(text.split("\n"), 1)
        number, shown = next(((n, line) for n, line in lines if not line.isascii()), (1, text))
        start = max(0, next((i for i, c in enumerate(shown) if not c.isascii()), 0) - 40)
        warn(
            f"{name} is not valid UTF-8, and was read as {assumed}. Line {number} then reads "
            f"{shown[start : start + 100]!r}. If that is wrong, {advice}."
        )
    return text


def _lines(text: str | None, name: str) -> str:
    text = re.sub(r"\r\n?", "\n", text or "")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{name} is not a text file, for line {line} holds a NUL: save it as CSV or JSON "
            "Lines in UTF-8, or give a spreadsheet or Parquet file its usual ending."
        )
    return text
