"""Warnings, which are printed at once and may be kept for the report."""

import sys
from collections.abc import Callable

from eaacd_vllm.cli.common.client import printable

Warn = Callable[[str], None]


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


class Warnings(list[str]):
    def __call__(self, message: str) -> None:
        if (message := printable(message)) not in self:
            warn(message)
            self.append(message)
