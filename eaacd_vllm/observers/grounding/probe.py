"""A stored probe on the served model: the chance that the passages lack a sentence's claim."""

import functools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Set
from pathlib import Path
from typing import Literal, Self

import numpy as np
import regex
from numpy.typing import NDArray
from pydantic import Field

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.fitted import Probe, Stored, Weight, load_fitted, logistic
from eaacd_vllm.observers.grounding.words import terms

TextFeature = Literal["new_word_share", "log_new_words", "has_new_number", "log_words"]

_LIST_NUMBER = regex.compile(r"^[#>*+_\s-]*+\d{1,3}[.)]\s")


class GroundingModel(Stored):
    """A sentence's log-odds are `intercept`, plus the mean of the probe's score over its tokens,
    plus each of `terms` times that feature of its text."""

    version: Literal[1]
    model: str  # only a label
    fingerprint: str  # of the weights that it was fitted on
    threshold: float = Field(ge=0, le=1)
    intercept: float
    terms: dict[TextFeature, Weight] = {}
    probe: Probe

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return load_fitted(cls, path, "grounding", command=False)

    def check_model(self, name: str, fingerprint: str) -> None:
        if self.fingerprint != fingerprint:
            raise UserError(
                f"The grounding model was fitted on {self.model}, and {name} has other weights "
                f"(fingerprint {fingerprint}, not {self.fingerprint}); remove grounding_model."
            )


class SecondOpinion:
    """On one answer. A step's row read the token before the one that it samples. So a token's score
    comes with the next token, and an answer's very last token has none."""

    def __init__(self, model: GroundingModel, prompt: Callable[[], str]) -> None:
        self._model = model
        self._known = functools.cache(lambda: terms(prompt()) if model.terms else set())
        self._scores: list[float] = []
        self._tokens: list[range] = []  # piece n is content[ends[n] : ends[n + 1]]
        self._ends = [0]

    def add(self, numbers: NDArray) -> None:
        self._scores += numbers[:, 0].tolist()

    def add_text(self, tokens: range, text: str) -> None:
        self._tokens.append(tokens)
        self._ends.append(self._ends[-1] + len(text))

    def has_read(self, start: int, end: int) -> bool:
        return all(row < len(self._scores) for row in self._rows(start, end))

    def unsupported(self, start: int, end: int, sentence: str) -> float:
        """0 if none of its tokens was read. A score that is not a number counts as unsupported."""
        scores = [self._scores[row] for row in self._rows(start, end) if row < len(self._scores)]
        if not scores:
            return 0.0
        model, features = self._model, text_features(sentence, self._known())
        text = sum(weight * features[name] for name, weight in model.terms.items())
        log_odds = model.intercept + float(np.mean(scores)) + text
        return 1.0 if math.isnan(log_odds) else logistic(log_odds)

    def _rows(self, start: int, end: int) -> list[int]:
        pieces = self._tokens[bisect_right(self._ends, start) - 1 : bisect_left(self._ends, end)]
        return sorted({token + 1 for tokens in pieces for token in tokens})


def text_features(sentence: str, prompt: Set[str]) -> dict[TextFeature, float]:
    """How many of its terms the prompt lacks. The number that it has in a list claims nothing."""
    own = terms(_LIST_NUMBER.sub("", sentence))
    new = own - prompt
    return {
        "new_word_share": len(new) / max(1, len(own)),
        "log_new_words": math.log1p(len(new)),
        "has_new_number": float(any(term[0].isdigit() for term in new)),
        "log_words": math.log1p(len(own)),
    }
