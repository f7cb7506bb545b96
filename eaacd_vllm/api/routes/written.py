"""Finds the tokens that spell a written message, in the prompt that ends with it."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eaacd_vllm.api.requests.spelling import Spelling
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Span

Spelled = tuple[range, str]  # some of the message's tokens, by place, and their share of its text
_SPACE = re.compile(r"\s")


def spelled(text: str, prompt: Sequence[int], tokenizer: Any) -> tuple[Span, list[Spelled]]:
    """The prompt's tokens that spell the message, and which of them spell each part of `text`."""
    spelling, core = Spelling(tokenizer, prompt), text.strip()
    wanted = spelling.normalised(core)
    if not wanted or (start := spelling.text.rfind(wanted)) < 0:
        raise UserError("The chat template does not print the last message as it was given.")
    first, last = spelling.tokens_over(start, start + len(wanted))
    ends = [min(edge - start, len(wanted)) for edge in spelling.edges[first + 1 : last + 1]]
    groups = list(_whole_characters(wanted, ends))
    offsets = _as_given([end for _, end in groups], wanted.decode(errors="replace"), core)
    offsets = [0, *(offset + len(text) - len(text.lstrip()) for offset in offsets)]
    parts = zip(groups, offsets, offsets[1:], strict=False)
    return (first, last), [(tokens, text[start:end]) for (tokens, _), start, end in parts]


def _whole_characters(text: bytes, ends: Sequence[int]) -> Iterator[tuple[range, int]]:
    """Groups tokens that share a character, and gives the characters up to each group's end."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    first = characters = 0
    for place, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        characters += len(decoder.decode(text[start:end]))
        if not decoder.getstate()[0]:
            yield range(first, place + 1), characters
            first = place + 1


def _as_given(offsets: list[int], normalised: str, given: str) -> list[int]:
    """A tokenizer that composes accents changes the length of words, but keeps the spaces."""
    if normalised == given:
        return offsets
    spaces = [[space.start() for space in _SPACE.finditer(text)] for text in (normalised, given)]
    ours, theirs = spaces if len(spaces[0]) == len(spaces[1]) else ([], [])
    moved = np.interp(offsets, [0, *ours, len(normalised)], [0, *theirs, len(given)])
    return moved.round().astype(int).tolist()
