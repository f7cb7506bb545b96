"""95% bootstrap intervals, resampling whole items."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import bootstrap


def interval(
    items: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray] = lambda mean: mean
) -> dict[str, Any]:
    """A function of the mean over `items` [n, ...], and its interval; none can be had from n = 1.

    The bootstrap is the basic one, reflected about the estimate. A distance between two noisy
    vectors is biased upwards, and a percentile interval would add that bias a second time.
    """
    value = statistic(items.mean(0))
    if len(items) < 2:
        return {"value": value.tolist(), "low": None, "high": None}
    low, high = bootstrap(
        (np.arange(len(items)),),
        lambda drawn: statistic(items[drawn].mean(0)),
        n_resamples=2000,
        method="basic",
        rng=0,
    ).confidence_interval
    return {"value": value.tolist(), "low": low.tolist(), "high": high.tolist()}


def spell(estimate: dict[str, Any], digits: int = 3) -> str:
    text = f"{estimate['value']:+.{digits}f}"
    if estimate["low"] is None:
        return text
    return f"{text} [{estimate['low']:+.{digits}f}, {estimate['high']:+.{digits}f}]"
