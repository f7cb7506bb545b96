"""Printing other people's text, and warnings, which a report may also keep."""

import sys
from collections.abc import Callable

Warn = Callable[[str], None]


def printable(text: str) -> str:
    """Spell out control characters, so that others' text cannot drive a terminal."""
    return "".join(
        c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text
    )


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


class Warnings(list[str]):
    """Prints each warning once, and keeps it."""

    def __call__(self, message: str) -> None:
        if (message := printable(message)) not in self:
            warn(message)
            self.append(message)
