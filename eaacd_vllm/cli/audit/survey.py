"""Picks replies for a person to mark, and estimates the true rate from those marks.

The replies are ranked by score and cut into bands, and each band gives an equal number of random
picks. The worst bands are the smallest, since their replies are the least predictable. A pick
stands for all of its band, so a poor score only widens the interval, and cannot bias the rate.

Shares are summed as fractions, since rounding could push one that is just at a limit past it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.stats import Estimate

BAND_SHARES = (0.14, 0.15, 0.18, 0.23, 0.30)  # of all replies, from the highest scores down
_FEWEST_PICKS = 4  # in a band
# A band's few marks may all agree by chance, so its variance is taken as if it had this many more,
# at the overall rate.
_BORROWED_MARKS = 3
# Wilson's lower bound is too high after one to three events. These are Poisson's 95% lower bounds
# for those, as shares of the estimate (Brown, Cai and DasGupta, 2001).
_FEW_EVENTS = {1: 0.0513, 2: 0.1777, 3: 0.2726}
_MOST_UNSEEN = 0.02  # of the log may be in bands with no mark, for the estimate to be given


class Band(NamedTuple):
    size: int
    picks: NDArray  # places among all replies
    density: float = 1.0  # of picks in it, against that of uniform ones


def cut(scores: NDArray, random: np.random.Generator, count: float) -> list[tuple[NDArray, float]]:
    """Each band's replies in the order in which they are picked, and its density."""
    ranked = np.lexsort((random.random(len(scores)), -scores))
    each = count / len(BAND_SHARES)
    if each < _FEWEST_PICKS or len(ranked) * min(BAND_SHARES) < each + 1:
        return [(random.permutation(ranked), 1.0)]
    bands = np.split(ranked, (np.cumsum(BAND_SHARES[:-1]) * len(ranked)).round().astype(int))
    return [(random.permutation(x), len(ranked) / len(bands) / len(x)) for x in bands]


def allot(sizes: ArrayLike, densities: ArrayLike, count: int) -> NDArray:
    """How many of `count` picks each band gives. What a small one cannot give, the others do."""
    sizes = np.asarray(sizes)
    if count >= sizes.sum():
        return sizes
    mass, is_full = sizes * np.asarray(densities), np.zeros(len(sizes), bool)
    while True:
        share = (count - sizes[is_full].sum()) / mass[~is_full].sum()
        wanted = np.where(is_full, sizes, mass * share)
        if not (wanted > sizes).any():
            return np.diff(np.floor(wanted.cumsum() + 0.5), prepend=0).astype(int)
        is_full |= wanted > sizes


def pick(cuts: Sequence[tuple[NDArray, float]], count: int) -> list[Band]:
    counts = allot([len(order) for order, _ in cuts], [density for _, density in cuts], count)
    return [Band(len(x), x[:n], density) for (x, density), n in zip(cuts, counts, strict=True)]


@dataclass(frozen=True)
class Sample:
    """In its methods, `made_up` is 1, 0 or NaN for each reply of the log."""

    bands: Sequence[Band]
    # How often more picks were asked for after marking. Each time gives a gate another chance to
    # pass by luck, so each halves the chance that the interval misses.
    top_ups: int = 0

    def weights(self) -> NDArray:
        """How many replies each one stands for: 0 unless it was picked."""
        found = np.zeros(sum(band.size for band in self.bands))
        for band in self.bands:
            found[band.picks] = band.size / max(1, len(band.picks))
        return found

    def interval(self, made_up: NDArray) -> tuple[float, float]:
        """The rate's 95% interval. A pick that is not marked could be either."""
        sizes, counts, marked, found = self._tally(made_up)
        low, _ = _bounds(sizes, counts, found, self.top_ups)
        return low, _bounds(sizes, counts, found + counts - marked, self.top_ups)[1]

    def rate(self, made_up: NDArray) -> Estimate | None:
        """None while the marks say nothing of a part of the log."""
        sizes, _, marked, found = self._tally(made_up)
        if sizes[marked == 0].sum() > _MOST_UNSEEN * sizes.sum():
            return None
        seen = np.array([sizes, marked, found]).T[marked > 0].tolist()
        value = sum(size * Fraction(k, n) for size, n, k in seen) / sum(row[0] for row in seen)
        return Estimate(float(value), *self.interval(made_up))

    def is_within(self, made_up: NDArray, limit: float) -> bool | None:
        """None while the marks cannot tell."""
        low, high = self.interval(made_up)
        return True if high <= limit else False if low > limit else None

    def picks_to_decide(self, made_up: NDArray, limit: float) -> int:
        """How many would put the interval on one side of the limit, at the marks' rate so far."""
        sizes, counts, marked, found = self._tally(made_up)
        rates = np.where(marked, found / np.maximum(marked, 1), found.sum() / max(1, marked.sum()))
        count, top_ups, densities = int(counts.sum()), self.top_ups, [x.density for x in self.bands]
        if (marked == counts).all():  # a small step would soon call for another
            count, top_ups = 10 * math.ceil(0.15 * count), top_ups + 1
        while count < sizes.sum():
            more = np.maximum(counts, allot(sizes, densities, count))
            low, high = _bounds(sizes, more, rates * more, top_ups)
            if not low <= limit < high:
                return count
            count, top_ups = 10 * math.ceil(count / 9), self.top_ups + bool(marked.any())
        return int(sizes.sum())

    def share_among(self, hits: NDArray, among: NDArray) -> Estimate | None:
        """Of the replies that `among` selects, the share that `hits` does too, going by the picks.
        The interval is for Kish's effective number of picks. None if `among` has no pick."""
        picks = ((at, band) for band in self.bands for at in band.picks if among[at])
        if not (weight := {at: Fraction(band.size, len(band.picks)) for at, band in picks}):
            return None
        total, found = sum(weight.values()), sum(weight[at] for at in weight if hits[at])
        effective = total**2 / sum(each**2 for each in weight.values())
        return stats.wilson(float(found / total), float(effective))

    def _tally(self, made_up: NDArray) -> NDArray:
        """The bands' replies, picks, marked picks and made-up picks."""
        marks = ((band.size, made_up[band.picks]) for band in self.bands)
        return np.array([(n, len(x), np.isfinite(x).sum(), np.nansum(x)) for n, x in marks], int).T


def _bounds(sizes: NDArray, counts: NDArray, found: NDArray, top_ups: int) -> tuple[float, float]:
    """Wilson's interval for the number of uniform picks that would be as precise, widened by half a
    mark and to whole replies. A band with no pick could hold anything, and a mark is certain."""
    replies, unseen = int(sizes.sum()), int(sizes[counts == 0].sum())
    sizes, counts, found = (each[counts > 0] for each in (sizes, counts, found))
    fewest, most = found.sum(), (sizes - counts + found).sum()
    if fewest < most:
        shares = sizes / sizes.sum()
        value = min(1.0, float(shares @ (found / counts)))
        spread = shares**2 / counts * (1 - counts / sizes)
        steadied = (found + _BORROWED_MARKS * value) / (counts + _BORROWED_MARKS)
        differ = 0 < found.sum() < counts.sum()  # or else nothing shows that the bands do
        ratio = steadied * (1 - steadied) / (value * (1 - value)) if differ else 1
        usual, strict = (NormalDist().inv_cdf(stats.ALPHA / 2 ** (1 + n)) for n in (0, top_ups))
        effective, step = (usual / strict) ** 2 / (spread * ratio).sum(), 0.5 / counts.sum()
        low = stats.wilson(max(0, value - step), effective).low
        high = stats.wilson(min(1, value + step), effective).high
        low = min(low, value * _FEW_EVENTS.get(round(found.sum()), 1))
        high = max(high, 1 - (1 - value) * _FEW_EVENTS.get(round((counts - found).sum()), 1))
        fewest = max(fewest, math.floor(low * sizes.sum()))
        most = min(most, math.ceil(high * sizes.sum()))
    return float(fewest / replies), float((most + unseen) / replies)
