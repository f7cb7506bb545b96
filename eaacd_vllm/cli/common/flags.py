"""Types of flags, and text that is given on the command line."""

import argparse
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from eaacd_vllm.cli.common import files
from eaacd_vllm.errors import UserError

_ADVICE = "Save it as UTF-8."


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
        return int(text)

    return whole_number


def share(text: str) -> float:
    """A bare 1 or 80 is refused: taken the wrong way, it would pass every run or none."""
    number = text.strip().removesuffix("%")
    with suppress(ArithmeticError):
        value = Decimal(number) / (100 if "%" in text else 1)
        if 0 <= value < 1 or (value == 1 and "%" in text):
            return float(value)
    raise argparse.ArgumentTypeError(f"write a share such as 0.8 or 80%, not {text!r}")


def add_table_arguments(add: Callable[..., object], roles: Collection[str]) -> None:
    """`add` is a parser's or a group's `add_argument`."""

    def column(text: str) -> tuple[str, str]:
        role, _, header = (part.strip() for part in text.partition("="))
        if role.lower() not in roles or not any(map(str.isalnum, header)):
            raise argparse.ArgumentTypeError(
                f"write ROLE=HEADER, where ROLE is one of {', '.join(roles)}, not {text!r}"
            )
        return role.lower(), header

    names = ", ".join(roles)
    add("--column", type=column, nargs="+", action="extend", metavar="ROLE=HEADER", help=names)
    add("--encoding", type=encoding, help="such as cp1251 (default: UTF-8)")


def encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding, as cp1251 is") from None
    return name


def read_prompt(argument: str) -> str:
    """The argument itself, or standard input if it is "-"."""
    if argument == "-":
        text = files.decode(sys.stdin.buffer.read(), "Standard input", advice=_ADVICE)
        argument = text.removesuffix("\n")  # a file's last newline would change the answer
    if not argument.strip():
        raise UserError("The prompt is empty.")
    return argument


def text_or_file(flag: str, given: str) -> str:
    """The value of a flag that takes TEXT or @FILE."""
    if given.startswith("@"):
        given = files.read_text(Path(given[1:]).expanduser(), advice=_ADVICE)
    elif given.lower().endswith((".txt", ".md")) and len(given.split()) == 1:
        raise UserError(f"{flag} would send the name {given!r} as text: write @{given} instead.")
    if not given.strip():
        raise UserError(f"The text of {flag} is empty.")
    return given.strip()
