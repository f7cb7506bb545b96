"""The prompt argument of `eaacd explain` and `eaacd endorse`."""

import sys

from eaacd_vllm.errors import UserError


def read_prompt(argument: str) -> str:
    """The argument itself, or standard input if it is "-"."""
    if argument != "-":
        return argument
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("The prompt on standard input is not UTF-8.") from None
    # The newline that ends a file is not part of the prompt, and would change the answer.
    return text.replace("\r\n", "\n").removesuffix("\n")
