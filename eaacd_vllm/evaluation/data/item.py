"""One question, whatever file it came from."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Item:
    """Multiple choice (`choices` and `gold`), or open (`answers`, any of which is right)."""

    question: str
    choices: tuple[str, ...] = ()
    gold: int = 0
    answers: tuple[str, ...] = ()

    @property
    def solution(self) -> str:
        return self.choices[self.gold] if self.choices else self.answers[0]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.question.encode()).hexdigest()[:12]
