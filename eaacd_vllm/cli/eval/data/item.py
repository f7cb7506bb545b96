"""One question, whatever file it came from."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

PARTS = ("question", "passage")  # items that share one are not independent


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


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
    def digest(self) -> str:
        return digest(self.question)

    def digests(self, parts: Iterable[str] = PARTS) -> set[str]:
        """What a risk file remembers of an item that it was fitted on."""
        return {digest(text) for part in parts if (text := getattr(self, part))}
