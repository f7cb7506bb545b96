"""The numbers that the worker sent for an answer's tokens, averaged over a sentence."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from eaacd_vllm.observers.grounding.sentences import Sentence


class TokenRows:
    """A step's row read the token before the one that it samples. So a token's numbers come with
    the next token, and an answer's very last token has none."""

    def __init__(self) -> None:
        self._rows: list[NDArray] = []
        self._tokens: list[range] = []  # piece n is content[ends[n] : ends[n + 1]]
        self._ends = [0]

    def add(self, numbers: NDArray | None) -> None:
        self._rows += [] if numbers is None else list(numbers)

    def add_text(self, tokens: range, text: str) -> None:
        self._tokens.append(tokens)
        self._ends.append(self._ends[-1] + len(text))

    def has_read(self, sentence: Sentence) -> bool:
        return all(row < len(self._rows) for row in self._rows_of(sentence))

    def mean(self, sentence: Sentence) -> NDArray | None:
        """None if none of its tokens was read."""
        rows = [self._rows[at] for at in sorted({*self._rows_of(sentence)}) if at < len(self._rows)]
        return np.array(rows, np.float64).mean(axis=0) if rows else None

    def _rows_of(self, sentence: Sentence) -> Iterator[int]:
        first = bisect_right(self._ends, sentence.start) - 1
        pieces = self._tokens[first : bisect_left(self._ends, sentence.end)]
        return (token + 1 for tokens in pieces for token in tokens)
