"""Drops sentences from an answer while it is still being written."""

from collections import deque

from eaacd_vllm.observers.grounding.sentences import Sentence, Splitter


class Redactor:
    """Call `decide` once for each sentence that `feed` and `finish` return, in order."""

    def __init__(self) -> None:
        self.dropped: list[tuple[int, int]] = []  # sorted and disjoint; only appended to
        self.settled = 0  # nothing before this will be dropped any more
        self.is_broken = False  # no well-formed remainder exists
        self._splitter = Splitter()
        self._waiting: deque[Sentence] = deque()
        self._is_finished = False

    @property
    def text(self) -> str:
        return self._splitter.text

    def feed(self, text: str) -> list[Sentence]:
        self._waiting += (found := self._splitter.feed(text))
        return found

    def finish(self) -> list[Sentence]:
        self._waiting += (found := self._splitter.finish())
        self._is_finished = True
        if not self._waiting:
            self.settled = len(self.text)
        return found

    def decide(self, keep: bool) -> None:
        sentence = self._waiting.popleft()
        if keep:
            self.settled = sentence.end
        else:
            edge = max(self.settled, self.dropped[-1][1] if self.dropped else 0)
            self.dropped.append((edge, sentence.end))
        if self._is_finished and not self._waiting:
            self.settled = len(self.text)

    def span_left(self, sentence: Sentence) -> tuple[int, int]:
        """Its span in what is left, empty if it was dropped. Ask once `settled` has passed it."""
        start, end = (
            at - sum(min(at, b) - a for a, b in self.dropped if a < at) for at in sentence[:2]
        )
        return start, end
