"""An answer's content as the stretches of prose between its reasoning and its tool calls.

Without a reasoning parser, reasoning stays in the content. It passes whole if the answer opens with
it and closes it, and is judged like any prose if not. A </think> is never dropped.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from eaacd_vllm.messages import Span
from eaacd_vllm.observers.grounding.redaction import Redactor
from eaacd_vllm.observers.grounding.sentences import Sentence

OPENS, CLOSES = "<think>", "</think>"


@dataclass
class Section:
    start: int  # in the content
    redactor: Redactor = field(default_factory=Redactor)
    last: Sentence | None = None
    is_closed: bool = False
    copied: int = 0  # of the redactor's dropped spans
    dropped_before: int = 0  # characters; known once the sections before it have settled


class Found(NamedTuple):
    """The sentences' offsets are in their section."""

    section: Section
    sentence: Sentence
    previous: Sentence | None

    def span(self) -> Span:
        """In the content."""
        return self.section.start + self.sentence.start, self.section.start + self.sentence.end

    def span_left(self) -> Span:
        """In what is left of the content, once `settled` has reached the sentence's end."""
        shift = self.section.start - self.section.dropped_before
        start, end = self.section.redactor.span_left(self.sentence)
        return shift + start, shift + end


class Sections:
    """Take each sentence from `found`, and have its section's redactor decide on it."""

    def __init__(self, opens_in_reasoning: bool) -> None:
        self.found: deque[Found] = deque()
        self.dropped: list[Span] = []
        self.settled = 0
        self.is_broken = False
        self._open = deque([Section(0)])  # those that have not settled
        self._unread, self._length = "", 0
        self._is_reasoning: bool | None = opens_in_reasoning or None  # None until the text shows
        self._dropped_length = 0

    def feed(self, text: str, is_last: bool = False) -> None:
        searched = max(0, len(self._unread) - len(CLOSES))
        self._unread += text
        if self._is_reasoning is None:
            if OPENS.startswith(head := self._unread.lstrip()) and not is_last:
                return
            self._is_reasoning = head.startswith(OPENS)
        at = 0
        while (marker := self._unread.find(CLOSES, max(at, searched))) >= 0:
            self._write("" if self._is_reasoning else self._unread[at:marker])
            self._close(passing=len(CLOSES) + (marker if self._is_reasoning else 0))
            self._is_reasoning, at = False, marker + len(CLOSES)
        self._unread = self._unread[at:]
        if is_last or not self._is_reasoning:
            end = self._unread.rfind("<", -len(CLOSES))
            if is_last or end < 0 or not CLOSES.startswith(self._unread[end:]):
                end = len(self._unread)
            self._write(self._unread[:end])
            self._unread = self._unread[end:]

    def end_section(self) -> None:
        self.feed("", is_last=True)
        self._is_reasoning = False
        self._close(passing=0)

    def settle(self) -> None:
        """Brings `dropped` and `settled` up to date with the decisions."""
        while True:
            section = self._open[0]
            redactor = section.redactor
            for start, end in redactor.dropped[section.copied :]:
                self.dropped.append((section.start + start, section.start + end))
                self._dropped_length += end - start
            section.copied, self.settled = len(redactor.dropped), section.start + redactor.settled
            self.is_broken |= redactor.is_broken
            if not section.is_closed or redactor.settled < len(redactor.text):
                return
            self._open.popleft()
            self._open[0].dropped_before = self._dropped_length

    def _write(self, text: str) -> None:
        self._length += len(text)
        self._note(self._open[-1].redactor.feed(text) if text else [])

    def _close(self, passing: int) -> None:
        self._note(self._open[-1].redactor.finish())
        self._open[-1].is_closed = True
        self._length += passing
        self._open.append(Section(self._length))

    def _note(self, sentences: list[Sentence]) -> None:
        section = self._open[-1]
        for sentence in sentences:
            self.found.append(Found(section, sentence, section.last))
            section.last = None if sentence.kind == "code" else sentence
