"""Estimates with 95% intervals, and tests for paired results.

`groups` has a number for each item, equal where items share a question or a passage. Such items
count for less than independent ones. Where no two are equal, it changes nothing.

A result of None is unknown, as is that of a reply that could not be graded.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

ALPHA = 0.05
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)

Groups = Sequence[int] | None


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
    p_value: float  # McNemar's exact test, over whole groups


def design_effect(values: ArrayLike, groups: Groups) -> float:
    """How many of these items are worth one independent item, in estimating the values' mean.
    It allows for there being few groups as Korn and Graubard (1998) do."""
    from scipy.stats import t  # here, since `eaacd audit` runs without SciPy

    if groups is None:
        return 1.0
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    n, count = len(group_of), len(sizes)
    worst = float(sizes @ sizes / n)  # each group as one item
    residuals = np.asarray(values, dtype=float)
    if count in (1, n) or np.ptp(residuals) == 0:
        return worst  # nothing shows how alike a group's items are
    residuals = residuals - residuals.mean()
    sums = np.bincount(group_of, residuals)
    ratio = (sums @ sums * count / (count - 1)) / (residuals @ residuals * n / (n - 1))
    few = (t.isf(ALPHA / 2, count - 1) / t.isf(ALPHA / 2, n - 1)) ** 2
    return float(np.clip(ratio * few, 1, worst))


def proportion(successes: Sequence[bool | None], groups: Groups = None) -> Estimate:
    """The share of the known results, in an interval that holds however the others would fall."""
    known = [each for each in successes if each is not None]
    least, most = (
        wilson(float(np.mean(filled)), len(filled) / design_effect(filled, groups))
        for guess in (False, True)
        for filled in [[guess if each is None else each for each in successes]]
    )
    return Estimate(float(np.mean(known or 0)), least.low, most.high)


def wilson(share: float, n: float) -> Estimate:
    """SciPy's interval takes only whole numbers of items."""
    centre = (n * share + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * (n * share * (1 - share) + _Z**2 / 4) ** 0.5 / (n + _Z**2)
    return Estimate(share, centre - margin if share else 0.0, centre + margin if share < 1 else 1.0)


def compare(
    baseline: Sequence[bool | None], other: Sequence[bool | None], groups: Groups = None
) -> Paired:
    """`other` minus `baseline` where both are known, with Bonett and Price's (2012) interval.

    A bootstrap would give [0, 0] where no answer changed, however few the items.
    """
    changes = np.array(other, float) - np.array(baseline, float)  # None becomes NaN
    known = ~np.isnan(changes)
    changes = changes[known].astype(int)
    groups = list(compress(groups, known)) if groups is not None and known.any() else None
    gained, lost, n = int((changes > 0).sum()), int((changes < 0).sum()), len(changes)
    effect = design_effect(changes, groups)
    padded = n / effect + 2
    up, down = (gained / effect + 1) / padded, (lost / effect + 1) / padded
    margin = _Z * ((up + down - (up - down) ** 2) / padded) ** 0.5
    difference = Estimate(
        (gained - lost) / max(n, 1), max(-1.0, up - down - margin), min(1.0, up - down + margin)
    )
    sums = changes if groups is None else np.bincount(groups, changes).astype(int)
    return Paired(difference, gained, lost, _sign_flip_p_value(sums))


def _sign_flip_p_value(sums: NDArray) -> float:
    """How often the total would be as far from zero, were each group's sign tossed for."""
    from scipy.stats import binom

    chances: NDArray = np.ones(1)  # of each total of the positive sums
    for size, count in Counter(abs(sums[sums != 0])).items():
        spread = np.zeros(size * count + 1)
        spread[::size] = binom.pmf(range(count + 1), count, 0.5)
        chances = np.convolve(chances, spread)
    smaller = min(sums[sums > 0].sum(), -sums[sums < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, of all these tests together, none is falsely significant 19 times in 20."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _placements(wrong: NDArray, risks: ArrayLike) -> tuple[NDArray, NDArray]:
    """For each wrong answer, the share of right ones with a lower risk; and the reverse."""
    from scipy.stats import rankdata

    values = np.asarray(risks)
    ranks = rankdata(values)
    of_wrong = (ranks[wrong] - rankdata(values[wrong])) / (~wrong).sum()
    of_right = 1 - (ranks[~wrong] - rankdata(values[~wrong])) / wrong.sum()
    return of_wrong, of_right


def auroc(
    wrong: ArrayLike, risks: ArrayLike, minus: ArrayLike | None = None, groups: Groups = None
) -> Estimate | None:
    """How often a wrong answer has a higher risk than a right one, with DeLong's interval; or the
    paired difference from the AUROC of `minus`. None without two answers of each kind."""
    wrong = np.asarray(wrong, dtype=bool)
    if min(wrong.sum(), (~wrong).sum()) < 2:
        return None
    parts = list(_placements(wrong, risks))
    if minus is not None:
        parts = [a - b for a, b in zip(parts, _placements(wrong, minus), strict=True)]
    value = float(parts[0].mean())
    influence = np.empty(len(wrong))
    influence[wrong], influence[~wrong] = ((part - value) / len(part) for part in parts)
    variance = float(sum(part.var(ddof=1) / len(part) for part in parts))
    margin = _Z * (variance * design_effect(influence, groups)) ** 0.5
    if margin < 1e-9:  # every pair agrees, which says little of a few items
        owners = np.arange(len(wrong)) if groups is None else np.asarray(groups)
        pairs = min(len(set(owners[side])) for side in (wrong, ~wrong))
        margin = 1 - (ALPHA / 2) ** (1 / pairs)  # the share of pairs that could still disagree
    floor = 0.0 if minus is None else -1.0
    return Estimate(value, max(floor, value - margin), min(1.0, value + margin))


def error_by_coverage(wrong: ArrayLike, risks: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """For each distinct risk: itself, the share of answers at or below it, and their error rate."""
    levels, level_of, counts = np.unique(np.asarray(risks), return_inverse=True, return_counts=True)
    answered = counts.cumsum()
    errors = np.bincount(level_of, weights=np.asarray(wrong, dtype=float)).cumsum()
    return levels, answered / answered[-1], errors / answered
