"""Fits the risk: a logistic regression on an answer's features, of which a probe may be one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, product

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.preprocessing import StandardScaler

from eaacd_vllm.cli.common import stats
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.risk.model import (
    DISAGREEMENT_FEATURES,
    LOGPROB_FEATURES,
    Feature,
    Probe,
    Term,
)

FOLDS = 5
# The features are strongly correlated and a few hundred labels are typical, so shrink firmly.
_C = 0.1
_PROBE_CS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03)
_CONSTANT = 1e-4  # a smaller spread is rounding, which scaling would blow up

Columns = dict[Feature, NDArray]


@dataclass(frozen=True)
class FittedRisk:
    intercept: float
    terms: dict[Feature, Term]
    probe: Probe | None
    risks: NDArray  # of the answers that it was fitted on, out of fold
    notes: list[str]


@dataclass(frozen=True)
class Linear:
    """Log-odds of `intercept` + `weights` · (x − `mean`)."""

    intercept: float
    mean: NDArray
    weights: NDArray

    @classmethod
    def fit(cls, x: NDArray, wrong: NDArray, c: float) -> "Linear":
        scaler = StandardScaler().fit(x)
        scale = np.where(scaler.scale_ < _CONSTANT, np.inf, scaler.scale_)
        found = LogisticRegression(C=c, max_iter=1000).fit((x - scaler.mean_) / scale, wrong)
        return cls(found.intercept_[0], scaler.mean_, found.coef_[0] / scale)

    def __call__(self, x: NDArray) -> NDArray:
        return self.intercept + (x - self.mean) @ self.weights


class _Folds:
    """Cross-validation that never divides a group."""

    def __init__(self, wrong: NDArray, groups: Sequence[int]) -> None:
        self.wrong, self.groups = wrong, groups
        if len(set(groups)) < len(groups):
            splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
            self.splits = list(splitter.split(wrong, wrong, groups))
        else:
            splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
            self.splits = list(splitter.split(wrong, wrong))

    def log_odds(self, x: NDArray, c: float = _C) -> NDArray:
        found = np.empty(len(x))
        for seen, unseen in self.splits:
            found[unseen] = Linear.fit(x[seen], self.wrong[seen], c)(x[unseen])
        return found

    def gain(self, candidate: NDArray, baseline: NDArray) -> stats.Estimate:
        gain = stats.auroc(self.wrong, candidate, minus=baseline, groups=self.groups)
        assert gain  # `fit` counted both classes
        return gain


def _matrix(columns: Columns) -> NDArray:
    return np.column_stack(list(columns.values()))


def _note(title: str, gain: stats.Estimate) -> str:
    decision = "Kept" if gain.low > 0 else "Dropped"
    return f"{decision} {title}: cross-validated AUROC {gain.format('+z.3f')}."


def fit(
    values: Sequence[Mapping[Feature, float]],
    wrong: NDArray,
    groups: Sequence[int],
    hidden: Mapping[int, NDArray],
) -> FittedRisk:
    """`hidden` has, by layer, each answer's mean hidden state."""
    right, failed = (len(set(compress(groups, side))) for side in (~wrong, wrong))
    if min(right, failed) < FOLDS:
        raise UserError(
            f"A risk model needs at least {FOLDS} right and {FOLDS} wrong answers to fit on, and "
            f"the questions for the fit gave {right} and {failed}: use more of them."
        )

    def take(names: Sequence[Feature]) -> Columns:
        return {name: np.array([row.get(name, np.nan) for row in values]) for name in names}

    folds, columns, notes = _Folds(wrong, groups), take(LOGPROB_FEATURES), []
    log_odds = folds.log_odds(_matrix(columns))
    disagreement = take(DISAGREEMENT_FEATURES)
    if _matrix(disagreement).std(axis=0).max() >= _CONSTANT:  # else the method is plain
        candidate = folds.log_odds(_matrix(columns | disagreement))
        notes.append(_note("disagreement with plain", gain := folds.gain(candidate, log_odds)))
        if gain.low > 0:
            columns, log_odds = columns | disagreement, candidate

    probe = None
    if hidden:
        layer, c, scores, candidate = _best_probe(folds, columns, hidden)
        gain = folds.gain(candidate, log_odds)
        notes.append(_note(f"the probe, at its best on layer {layer} with C = {c:g}", gain))
        if gain.low > 0:
            whole = Linear.fit(hidden[layer], wrong, c)
            probe = Probe(layer=layer, weights=[float(f"{w:.6g}") for w in whole.weights])
            # Out-of-fold scores set its weight, since it flatters the answers that it has seen.
            # The server computes the dot product alone, so they are shifted to match.
            columns["probe"] = scores - whole.intercept + whole.mean @ probe.weights
            log_odds = candidate

    line = Linear.fit(_matrix(columns), wrong, _C)
    terms = {n: Term(mean=line.mean[i], weight=line.weights[i]) for i, n in enumerate(columns)}
    return FittedRisk(line.intercept, terms, probe, expit(log_odds), notes)


def _best_probe(
    folds: _Folds, columns: Columns, hidden: Mapping[int, NDArray]
) -> tuple[int, float, NDArray, NDArray]:
    """Its layer, its C, its own log-odds, and those of the regression that it joins."""
    trials = []
    for layer, c in product(sorted(hidden), _PROBE_CS):
        scores = folds.log_odds(hidden[layer], c)
        trials.append((layer, c, scores, folds.log_odds(_matrix(columns | {"probe": scores}))))
    return max(trials, key=lambda trial: roc_auc_score(folds.wrong, trial[-1]))
