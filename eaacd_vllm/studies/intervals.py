"""95% bootstrap intervals, resampling whole items."""

from collections.abc import Callable
from typing import Any

import numpy as np

RESAMPLES = 2000


def interval(
    items: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = lambda mean: mean
) -> dict[str, Any]:
    """A function of the mean over `items` [n, ...], and its interval; none can be had from n = 1.

    The bootstrap is the basic one, reflected about the estimate. A distance between two noisy
    vectors is biased upwards, and a percentile interval would add that bias a second time.
    """
    count = len(items)
    value = statistic(items.mean(0))
    if count < 2:
        return {"value": value.tolist(), "low": None, "high": None}
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    resampled = [statistic(np.tensordot(draw / count, items, 1)) for draw in draws]
    low, high = 2 * value - np.quantile(resampled, [0.975, 0.025], axis=0)
    return {"value": value.tolist(), "low": low.tolist(), "high": high.tolist()}


def spell(estimate: dict[str, Any], digits: int = 3) -> str:
    text = f"{estimate['value']:+.{digits}f}"
    if estimate["low"] is None:
        return text
    return f"{text} [{estimate['low']:+.{digits}f}, {estimate['high']:+.{digits}f}]"
