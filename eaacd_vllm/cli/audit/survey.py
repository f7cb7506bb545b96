"""Picks replies for a person to mark, and estimates the true rate from those marks.

The replies are ranked by score and cut into bands, and each band gives an equal number of random
picks. The worst bands are the smallest, since their replies are the least predictable. A pick
stands for all of its band, so a poor score only widens the interval, and cannot bias the rate.

Shares are summed as fractions, since rounding could push one that is just at a limit past it.
"""

from collections.abc import Sequence
from fractions import Fraction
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


class Band(NamedTuple):
    size: int
    picks: NDArray  # places among all replies


def pick(scores: ArrayLike, lots: ArrayLike, count: int) -> list[Band]:
    """`lots` has a random number for each reply, and in each band the lowest ones win."""
    lots, ranked = np.asarray(lots), np.lexsort((lots, -np.asarray(scores)))
    each = count / len(BAND_SHARES)
    if each < _FEWEST_PICKS or len(ranked) * min(BAND_SHARES) < each + 1:
        return [Band(len(ranked), np.argsort(lots)[:count])]
    # Lots have broken ties in score, so a band is drawn by other digits of them.
    draws = (lots * 2**20) % 1
    bands = np.split(ranked, (np.cumsum(BAND_SHARES[:-1]) * len(ranked)).round().astype(int))
    counts = np.diff((np.arange(len(bands) + 1) * each).round().astype(int))
    return [
        Band(len(band), band[np.argsort(draws[band])[:wanted]])
        for band, wanted in zip(bands, counts, strict=True)
    ]


def weights(bands: Sequence[Band], replies: int) -> NDArray:
    """How many replies each one stands for: 0 unless it was picked."""
    found = np.zeros(replies)
    for size, picks in bands:
        found[picks] = size / len(picks)
    return found


def rate(bands: Sequence[Band], made_up: NDArray) -> Estimate | None:
    """`made_up` is 1, 0 or NaN for each reply. The interval allows for an unmarked pick being
    either. None while some band has no mark."""
    marks = [made_up[band.picks] for band in bands]
    if any(np.isnan(each).all() for each in marks):
        return None
    replies = sum(band.size for band in bands)
    shares = np.array([band.size for band in bands]) / replies
    low, high = (_complete(shares, [np.nan_to_num(x, nan=fill) for x in marks]) for fill in (0, 1))
    found = sum(
        band.size * Fraction(int(np.nansum(each)), int(np.isfinite(each).sum()))
        for band, each in zip(bands, marks, strict=True)
    )
    return Estimate(float(found / replies), low.low, high.high)


def _complete(shares: NDArray, marks: Sequence[NDArray]) -> Estimate:
    """Wilson's interval, for the number of uniform picks that would be as precise."""
    counts, found = np.array([(len(each), each.sum()) for each in marks]).T
    value = float(shares @ (found / counts))
    if not 0 < found.sum() < counts.sum():  # nothing shows that the bands differ
        return stats.wilson(float(found.any()), 1 / (shares**2 / counts).sum())
    steadied = (found + _BORROWED_MARKS * value) / (counts + _BORROWED_MARKS)
    variance = (shares**2 * steadied * (1 - steadied) / counts).sum()
    return stats.wilson(value, value * (1 - value) / variance)


def share_among(bands: Sequence[Band], hits: NDArray, among: NDArray) -> Estimate | None:
    """Of the replies that `among` selects, the share that `hits` does too, going by the picks.
    The interval is for Kish's effective number of picks. None if `among` has no pick."""
    weight = {at: Fraction(size, len(picks)) for size, picks in bands for at in picks if among[at]}
    if not weight:
        return None
    total, found = sum(weight.values()), sum(weight[at] for at in weight if hits[at])
    effective = total**2 / sum(each**2 for each in weight.values())
    return stats.wilson(float(found / total), float(effective))
