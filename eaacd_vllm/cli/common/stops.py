"""Where a generated answer ends.

Some models open with a blank line. A server that stops at a line break would return nothing for
them, so such a prompt is sent again with no stop strings, and the reply is cut here.
"""

from collections.abc import Sequence
from itertools import accumulate

from eaacd_vllm.cli.common.client import Json


def may_have_stopped_early(text: str, stop: Sequence[str]) -> bool:
    return not text.strip() and any(string.isspace() for string in stop)


def first_answer(text: str, stop: Sequence[str]) -> str:
    """From the first visible character to the first stop string after it."""
    text = text.lstrip()
    for string in stop:
        text = text.partition(string)[0]
    return text


def is_cut(choice: Json, stop: Sequence[str]) -> bool:
    """Whether the token limit came before the end of a completion's `first_answer`."""
    ended = any(string in choice["text"].lstrip() for string in stop)
    return choice["finish_reason"] == "length" and not ended


def answer_length(tokens: Sequence[str], stop: Sequence[str]) -> int:
    """How many tokens a server would have generated for `first_answer`, its stop included."""
    for length, text in enumerate(accumulate(tokens), 1):
        if any(string in text.lstrip() for string in stop):
            return length
    return len(tokens)
