"""One question, whatever file it came from."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from eaacd_vllm.cli.common.journal import digest

PARTS = ("question", "passage")  # items that share one are not independent


@dataclass(frozen=True, slots=True)
class Item:
    """Multiple choice (`choices` and `gold`), or open (`answers`, any of which is right). An open
    question with no answers should be declined. Items that are equal are repeats of each other."""

    question: str
    choices: tuple[str, ...] = ()
    gold: int = 0
    answers: tuple[str, ...] = ()
    passage: str = ""
    cells: tuple[tuple[str, str], ...] = ()  # the other columns that the template names
    id: str = field(default="", compare=False)

    @property
    def answerable(self) -> bool:
        return bool(self.choices or self.answers)

    @property
    def solution(self) -> str:
        if self.choices:
            return self.choices[self.gold]
        return self.answers[0] if self.answers else "I don't know."

    @property
    def expected(self) -> str:
        return self.solution if self.choices else " | ".join(self.answers)

    def reply_key(self, reply: str) -> str:
        """What a person's mark is stored under. It belongs to the reply, not to a method."""
        return digest(json.dumps([self.question, self.passage, self.cells, self.choices, reply]))

    def digests(self, parts: Iterable[str] = PARTS) -> set[str]:
        """What a risk file remembers of an item that it was fitted on."""
        return {digest(text) for part in parts if (text := getattr(self, part))}
