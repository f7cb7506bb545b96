"""Estimates with 95% intervals, and tests for paired results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binomtest, norm, rankdata

ALPHA = 0.05
_Z = float(norm.isf(ALPHA / 2))


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def format(self, spec: str, scale: float = 1) -> str:
        value, low, high = (format(x * scale, spec) for x in (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"

    @property
    def percent(self) -> str:
        return self.format(".1f", 100)

    @property
    def points(self) -> str:
        return self.format("+z.1f", 100)


@dataclass(frozen=True)
class Paired:
    difference: Estimate
    wrong_to_right: int
    right_to_wrong: int
    p_value: float  # McNemar's exact test


def proportion(successes: Sequence[bool]) -> Estimate:
    """With Wilson's interval."""
    test = binomtest(int(sum(successes)), len(successes))
    low, high = test.proportion_ci(1 - ALPHA, method="wilson")
    return Estimate(float(test.statistic), float(low), float(high))


def compare(baseline: Sequence[bool], other: Sequence[bool]) -> Paired:
    """`other` minus `baseline` on the same items, with Bonett and Price's (2012) interval.

    A bootstrap would give [0, 0] where no answer changed, however few the items.
    """
    gained = sum(b and not a for a, b in zip(baseline, other, strict=True))
    lost = sum(a and not b for a, b in zip(baseline, other, strict=True))
    n = len(baseline)
    up, down = (gained + 1) / (n + 2), (lost + 1) / (n + 2)
    margin = _Z * ((up + down - (up - down) ** 2) / (n + 2)) ** 0.5
    difference = Estimate(
        (gained - lost) / n, max(-1.0, up - down - margin), min(1.0, up - down + margin)
    )
    p_value = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    return Paired(difference, gained, lost, p_value)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, of all these tests together, none is falsely significant 19 times in 20."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _placements(wrong: NDArray, risks: ArrayLike) -> tuple[NDArray, NDArray]:
    """For each wrong answer, the share of right ones with a lower risk; and the reverse."""
    values = np.asarray(risks)
    ranks = rankdata(values)
    of_wrong = (ranks[wrong] - rankdata(values[wrong])) / (~wrong).sum()
    of_right = 1 - (ranks[~wrong] - rankdata(values[~wrong])) / wrong.sum()
    return of_wrong, of_right


def auroc(wrong: ArrayLike, risks: ArrayLike, minus: ArrayLike | None = None) -> Estimate | None:
    """How often a wrong answer has a higher risk than a right one, with DeLong's interval; or the
    paired difference from the AUROC of `minus`. None without two answers of each kind."""
    wrong = np.asarray(wrong, dtype=bool)
    if min(wrong.sum(), (~wrong).sum()) < 2:
        return None
    parts = list(_placements(wrong, risks))
    if minus is not None:
        parts = [a - b for a, b in zip(parts, _placements(wrong, minus), strict=True)]
    value = float(parts[0].mean())
    margin = _Z * float(sum(part.var(ddof=1) / len(part) for part in parts)) ** 0.5
    floor = 0.0 if minus is None else -1.0
    return Estimate(value, max(floor, value - margin), min(1.0, value + margin))


def error_by_coverage(wrong: ArrayLike, risks: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """For each distinct risk: itself, the share of answers at or below it, and their error rate."""
    levels, level_of, counts = np.unique(np.asarray(risks), return_inverse=True, return_counts=True)
    answered = counts.cumsum()
    errors = np.bincount(level_of, weights=np.asarray(wrong, dtype=float)).cumsum()
    return levels, answered / answered[-1], errors / answered
