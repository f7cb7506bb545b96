"""The base of readers that give a result for each sentence of an answer."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eaacd_vllm.observers.base import Ending, Reader
from eaacd_vllm.observers.grounding.redaction import Redactor
from eaacd_vllm.observers.grounding.sentences import Sentence, Splitter


class _Piece(NamedTuple):
    tokens: range
    start: int  # in the content
    end: int


class SentenceReader(Reader):
    """Averages the numbers of the rows that have read a sentence's tokens.

    A step's row read the token before the one that it samples. So a token's numbers come with the
    next token, and an answer's very last token has none.
    """

    def __init__(self, splitter: Splitter | Redactor | None = None) -> None:
        self._splitter = splitter or Splitter()
        self._rows: list[NDArray] = []
        self._pieces: deque[_Piece] = deque()
        self._waiting: deque[tuple[Sentence, list[int]]] = deque()  # for their tokens' numbers

    def judge(self, sentence: Sentence, text: str, mean: NDArray | None) -> None:
        """Called for each sentence in turn. `mean` is None if none of its tokens was read."""
        raise NotImplementedError

    @property
    def content(self) -> str:
        return self._splitter.text

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        assert numbers is not None
        self._rows += list(numbers)
        self._judge_ready([])

    def add_text(self, tokens: range, text: str) -> None:
        start = len(self.content)
        self._pieces.append(_Piece(tokens, start, start + len(text)))
        self._judge_ready(self._splitter.feed(text))

    def finish(self, ending: Ending) -> str | None:
        self._judge_ready(self._splitter.finish(), at_end=True)
        return None

    def _judge_ready(self, complete: list[Sentence], at_end: bool = False) -> None:
        self._waiting += ((sentence, self._tokens_of(sentence)) for sentence in complete)
        while self._waiting and (at_end or self._waiting[0][1][-1] + 1 < len(self._rows)):
            sentence, tokens = self._waiting.popleft()
            rows = [self._rows[token + 1] for token in tokens if token + 1 < len(self._rows)]
            mean = np.array(rows, np.float64).mean(axis=0) if rows else None
            self.judge(sentence, self.content[sentence.start : sentence.end], mean)

    def _tokens_of(self, sentence: Sentence) -> list[int]:
        while self._pieces[0].end <= sentence.start:
            self._pieces.popleft()
        tokens: set[int] = set()
        for piece in self._pieces:
            if piece.start >= sentence.end:
                break
            tokens.update(piece.tokens)
        return sorted(tokens)
