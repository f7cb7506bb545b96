"""A threshold whose error rate is guaranteed: Learn-then-Test (Angelopoulos et al., 2021).

Thresholds are tested from low to high on answers that the fit never saw, up to the first failure.
A threshold that breaks the rate can then be chosen only if the first such one passes its own test,
so there is no multiplicity to pay for. Nothing but the fit's own answers may set that sequence.

MAPIE has this test, but counts every answer as independent, which those of one passage are not.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta

from eaacd_vllm.cli.common.stats import design_effect

_CANDIDATES = 50
_GROWTHS = np.geomspace(1.25, 50, 40)  # beyond that, a forecast is a guess
_PRIOR = 20  # in a forecast, the predicted error rate counts as this many observed answers


@dataclass(frozen=True)
class Judged:
    """Answers, each with a risk from a model that had not seen it."""

    risks: NDArray
    wrong: NDArray
    groups: NDArray

    def counts(self, threshold: float) -> tuple[float, float]:
        """The wrong answers and all answers below it, counted as independent ones."""
        kept = self.risks < threshold
        if not kept.any():
            return 0, 0
        effect = design_effect(self.wrong[kept], self.groups[kept].tolist())
        return self.wrong[kept].sum() / effect, kept.sum() / effect

    def forecast(self, thresholds: NDArray) -> tuple[NDArray, NDArray]:
        """The same counts, with each outcome averaged with its risk, so that luck weighs less."""
        kept = self.risks < thresholds[:, None]
        return kept @ ((self.wrong + self.risks) / 2), kept.sum(axis=1)


def upper_bound(wrong: ArrayLike, answers: ArrayLike, confidence: float) -> NDArray:
    """Clopper and Pearson's: the binomial test rejects every error rate above it."""
    right = np.subtract(answers, wrong)
    return np.where(right > 0, beta.ppf(confidence, np.add(wrong, 1), right), 1.0)


class Guarantee:
    def __init__(self, fitted: Judged, fresh: Judged, confidence: float) -> None:
        self._fitted, self._fresh, self._confidence = fitted, fresh, confidence
        shares = np.arange(1, _CANDIDATES) / _CANDIDATES
        self._candidates = np.unique([*np.quantile(fitted.risks, shares), 1.0])
        # The lowest thresholds keep too few answers to pass, so start where a pass is likeliest.
        start = upper_bound(*fitted.forecast(self._candidates), confidence).argmin()
        self._sequence: list[float] = self._candidates[start:].tolist()

    def _bound(self, threshold: float) -> float:
        return float(upper_bound(*self._fresh.counts(threshold), self._confidence))

    def threshold(self, error_rate: float) -> float:
        """The highest that is certified; if none is, 0, which answers nothing."""
        certified = 0.0
        for threshold in self._sequence:
            if self._bound(threshold) > error_rate:
                break
            certified = threshold
        return certified

    def lowest_rate(self) -> float:
        """The lowest error rate that gets a threshold, rounded up to a tenth of a percent."""
        return math.ceil(1000 * self._bound(self._sequence[0])) / 1000

    def growth_needed(self, error_rate: float) -> float | None:
        """How many times as many questions would have an even chance of certifying this rate."""
        risks = np.concatenate([self._fitted.risks, self._fresh.risks])
        wrong = np.concatenate([self._fitted.wrong, self._fresh.wrong]).astype(float)
        kept = risks < self._candidates[:, None]
        answers = kept.sum(axis=1)
        predicted = kept @ risks / np.maximum(answers, 1)
        rates = (kept @ wrong + _PRIOR * predicted) / (answers + _PRIOR)
        worth = np.array([self._fresh.counts(threshold)[1] for threshold in self._candidates])
        for growth in _GROWTHS:
            bounds = upper_bound(growth * worth * rates, growth * worth, self._confidence)
            if bounds.min() <= error_rate:
                return float(growth)
        return None
