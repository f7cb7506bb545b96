"""Fits the head's three logistic regressions, and measures scores against labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.tune.checker.examples import (
    CONTRADICTS,
    HELP_DESK,
    INVENTED,
    NO_CLAIM,
    UNMARKED,
    Example,
)
from eaacd_vllm.observers.grounding.checker.file import Head, Linear
from eaacd_vllm.observers.grounding.checker.model import LABELS

# The share of the help desk's sound sentences that the threshold flags. It leaves a margin under a
# tenth, because unfamiliar traffic gets more.
_FALSE_ALARMS = 0.08
_FOLDS = 5
_C = 0.003
_VERDICT_SCALE = 4  # the model's own verdict is shrunk less than its many states


def fit(examples: Sequence[Example], features: NDArray) -> tuple[Head, float, NDArray]:
    """The head, its threshold, and each example's score from a fit that never saw its source."""
    labels = np.array([example.label for example in examples])
    unsupported = np.isin(labels, (INVENTED, CONTRADICTS))
    scores = np.empty(len(examples))
    for seen, unseen in GroupKFold(_FOLDS).split(labels, groups=[e.group for e in examples]):
        line = _regression(features[seen], unsupported[seen])
        scores[unseen] = expit(features[unseen] @ line.weights + line.intercept)
    known = labels != UNMARKED
    head = Head(
        unsupported=_regression(features, unsupported),
        contradicted=_regression(features[unsupported], labels[unsupported] == CONTRADICTS),
        makes_claim=_regression(features[known], labels[known] != NO_CLAIM),
    )
    is_help_desk = np.array([example.origin == HELP_DESK for example in examples])
    threshold = np.quantile(scores[is_help_desk & ~unsupported], 1 - _FALSE_ALARMS)
    return head, round(float(threshold), 2), scores


def _regression(features: NDArray, truth: NDArray) -> Linear:
    mean, spread = features.mean(0), features.std(0)
    scale = np.where(spread < 1e-4, np.inf, spread)  # a smaller spread is only rounding
    scale[-len(LABELS) :] /= _VERDICT_SCALE
    found = LogisticRegression(C=_C, max_iter=1000, tol=1e-5).fit((features - mean) / scale, truth)
    weights = [float(f"{weight:.5g}") for weight in found.coef_[0] / scale]
    return Linear(intercept=round(found.intercept_[0] - mean @ weights, 5), weights=weights)


def figures(
    labels: Sequence[str], groups: Sequence[str], scores: Sequence[float], threshold: float
) -> dict[str, str]:
    """By their headings, with 95% intervals that allow for sentences which share a source."""
    label, score = np.array(labels), np.array(scores)
    group = np.unique(groups, return_inverse=True)[1]
    kinds = {INVENTED: label == INVENTED, CONTRADICTS: label == CONTRADICTS}
    sound = ~kinds[INVENTED] & ~kinds[CONTRADICTS]
    found = {"sentences": " + ".join(str(rows.sum()) for rows in (*kinds.values(), sound))}
    for name, rows in ({"all": ~sound} | kinds).items():
        among = rows | sound
        auroc = stats.auroc(rows[among], score[among], groups=group[among].tolist())
        found[f"AUROC, {name}"] = auroc.format(".3f") if auroc else "n/a"
    for name, rows in (kinds | {"sound": sound}).items():
        flagged = (score[rows] >= threshold).tolist()
        share = stats.proportion(flagged, group[rows].tolist()) if flagged else None
        found[f"% flagged, {name}"] = share.format(".0f", 100) if share else "n/a"
    return found
