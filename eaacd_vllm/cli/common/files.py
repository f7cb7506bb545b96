"""How the commands read, download and write text, and keep a file that is only appended to."""

import bz2
import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import requests
from pydantic import TypeAdapter

from eaacd_vllm.errors import UserError

MAX_BYTES = 512 * 2**20  # once unpacked
_ADVICE = (
    "Save it as UTF-8, or name its encoding, as in --encoding cp1251. Excel's plain CSV is "
    "cp1252 in western Europe and the Americas. A spreadsheet or Parquet file needs its usual "
    "ending."
)
_OPENERS: dict[str, Callable[..., Any]] = {".bz2": bz2.open, ".gz": gzip.open}
Entry = TypeVar("Entry")


def read_text(path: Path, encoding: str | None = None, **options: str) -> str:
    """Unpacks a .gz or .bz2 file. The `options` are those of `decode`."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path}: {cause}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} holds over {MAX_BYTES // 2**20} MiB: give a part of it.")
    return decode(data, str(path), encoding, **options)


def decode(
    data: bytes,
    name: str,
    encoding: str | None = None,
    errors: str = "strict",
    advice: str = _ADVICE,
) -> str:
    """In `encoding`, or else in UTF-8 unless a byte-order mark says otherwise. Lines end in \\n."""
    try:
        text = data.decode(encoding or json.detect_encoding(data), errors)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{name}, line {line}: not valid {encoding or 'UTF-8'}. {advice}") from None
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{name} is not a text file, for line {line} holds a NUL.")
    return text


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"Cannot download {name} ({cause}): give a copy with --data.") from None


def download(url: str, name: str) -> str:
    with downloading(name):
        response = requests.get(url, timeout=60)
        response.raise_for_status()
    return decode(response.content, url)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message, and so into exit status 2."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def write(path: Path, content: str | bytes) -> None:
    """Replaces the file only once all of the new content is on the disk."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def entries(path: Path, shapes: TypeAdapter[Entry], refusal: str) -> Iterator[tuple[Any, Entry]]:
    """Each line of a file that `append` keeps, as JSON and as validated. The file is made if it
    is missing, so that a folder that cannot be written is refused before any work."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        lines = path.read_bytes().splitlines()
    for number, line in enumerate(lines, 1):
        try:
            entry = shapes.validate_python(value := json.loads(line))
        except (json.JSONDecodeError, UnicodeError):
            continue  # a crash or a full disk tore it, so it was never taken as saved
        except (ValueError, RecursionError):
            raise UserError(f"{path}, line {number} {refusal}") from None
        yield value, entry


def append(path: Path, lines: Iterable[str], durable: bool = False) -> None:
    """They start on a line of their own, even after a torn one. If `durable`, they are on the disk
    when this returns."""
    data = "".join(f"{line}\n" for line in lines).encode()
    with writing(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        file.write(data if file.read(1) in b"\n" else b"\n" + data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
