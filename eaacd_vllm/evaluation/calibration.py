"""Fits the risk model: a logistic regression, and a threshold for a requested error rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from eaacd_vllm import risk
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data import repeats
from eaacd_vllm.evaluation.data.dataset import PUBLISHED, Dataset
from eaacd_vllm.evaluation.report import stats
from eaacd_vllm.evaluation.report.summary import summarise
from eaacd_vllm.evaluation.run.contenders import Contender
from eaacd_vllm.evaluation.run.runner import TaskRunner
from eaacd_vllm.evaluation.tuning import Tuned, halves
from eaacd_vllm.risk import Feature, RiskModel, Term, Trace

_FOLDS = 5
_MIN_ANSWERED = 10  # a threshold that rests on fewer answers is luck
_EXTRAS = {
    "disagreement with plain": risk.disagreement_features,
    "expert signals": risk.expert_features,
}


@dataclass(frozen=True)
class Fit:
    model: RiskModel
    notes: list[str]


def check(data: Dataset) -> None:
    """Refuse what could not be fitted on, whatever the answers."""
    if data.multiple_choice:
        raise UserError("--risk judges generated answers: give it open questions, without choices.")
    if (count := len(set(data.groups))) < 4 * _FOLDS - 1:
        raise UserError(
            f"A risk model needs at least {4 * _FOLDS - 1} different questions, not {count}, and "
            "hundreds to be of use; those that share a passage count as one."
        )


def tune(runner: TaskRunner, data: Dataset, method: Contender, error_rate: float) -> Tuned:
    """Fit on half of the questions, and report on the other half."""
    fitting, held_out = (replace(data, sample=half) for half in halves(data))
    outcomes = runner.run(fitting, [method], traced=True)[PUBLISHED][method.label]
    traces, wrong = [o.trace for o in outcomes], [not o.correct["acc"] for o in outcomes]
    fitted = fit(traces, wrong, error_rate, runner.client.info.model, method.label, fitting.groups)
    for note in fitted.notes:
        print(note)
    parts = repeats.varying_parts(data.items)
    digests = sorted(set().union(*(data.items[index].digests(parts) for index in fitting.sample)))
    model = fitted.model.model_copy(update={"fitted_on": digests})
    tasks = summarise(held_out, runner.run(held_out, [method], traced=True), model)
    found = tasks[0].methods[0].abstention
    if found and found.error_when_answering:
        verdict = (
            f"It answers {100 * found.coverage.value:.1f}% of {found.n} held-out questions with "
            f"{found.error_when_answering.percent}% wrong, for a target of {100 * error_rate:g}% "
            f"and against {100 * found.error.value:.1f}% without abstaining."
        )
    else:
        verdict = f"At an error rate of {100 * error_rate:g}% it answers no held-out question."
    return Tuned(method, model.model_dump(), verdict, tasks)


def _regression() -> Pipeline:
    # The features are strongly correlated and a few hundred labels are typical, so shrink firmly.
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.1))


def fit(
    traces: Sequence[Trace],
    wrong: Sequence[bool],
    error_rate: float,
    model: str,
    method: str,
    groups: stats.Groups = None,
) -> Fit:
    labels = np.array(list(compress(wrong, traces)), dtype=bool)
    groups = list(compress(groups or range(len(traces)), traces))
    traces = [trace for trace in traces if trace]
    right, failed = (len(set(compress(groups, side))) for side in (~labels, labels))
    if min(right, failed) < _FOLDS:
        raise UserError(
            f"A risk model needs at least {_FOLDS} right and {_FOLDS} wrong answers to fit on, and "
            f"half of these questions gave {right} and {failed}: use more of them."
        )
    values = [risk.features(trace) for trace in traces]

    def matrix(names: Sequence[Feature]) -> NDArray:
        return np.array([[row[name] for name in names] for row in values], dtype=float)

    def out_of_fold(names: Sequence[Feature]) -> NDArray:
        if len(set(groups)) < len(groups):
            splitter = StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=0)
            folds = splitter.split(labels, labels, groups)
        else:
            folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
        return cross_val_predict(
            _regression(), matrix(names), labels, cv=folds, method="predict_proba"
        )[:, 1]

    names, notes = list(risk.logprob_features(traces[0])), []
    risks = out_of_fold(names)
    for title, extract in _EXTRAS.items():
        extra = list(extract(traces[0]))
        if not all(map(extract, traces)) or matrix(extra).std(axis=0).max() < 1e-4:
            continue  # this method has none to offer
        candidate = out_of_fold(names + extra)
        gain = stats.auroc(labels, candidate, minus=risks, groups=groups)
        assert gain  # both classes were counted above
        if gain.low > 0:
            names, risks = names + extra, candidate
        decision = "Kept" if gain.low > 0 else "Dropped"
        notes.append(f"{decision} {title}: cross-validated AUROC {gain.format('+z.3f')}.")

    threshold = choose_threshold(labels, risks, error_rate)
    if not threshold:
        notes.append(
            f"No threshold kept {_MIN_ANSWERED} answers within an error rate of {error_rate:.0%}, "
            "so this model always abstains; its risks still hold. Try a higher --error-rate."
        )
    scaler, regression = (step for _, step in _regression().fit(matrix(names), labels).steps)
    weights = regression.coef_[0] / scaler.scale_
    fitted = RiskModel(
        version=1,
        model=model,
        method=method,
        intercept=regression.intercept_[0],
        terms={n: Term(mean=scaler.mean_[i], weight=weights[i]) for i, n in enumerate(names)},
        error_rate=error_rate,
        threshold=threshold,
    )
    return Fit(fitted, notes)


def choose_threshold(wrong: NDArray, risks: NDArray, error_rate: float) -> float:
    """The one that answers most while the error stays within the rate, both as observed and as the
    risks predict it. The observed rate alone would favour a lucky run of answers."""
    levels, coverage, observed = stats.error_by_coverage(wrong, risks)
    predicted = stats.error_by_coverage(risks, risks)[2]
    enough = np.round(coverage * len(risks)) >= _MIN_ANSWERED
    within = np.flatnonzero(enough & (np.maximum(observed, predicted) <= error_rate))
    if not len(within):
        return 0.0
    last = within[-1]
    return float(levels[last : last + 2].mean()) if last + 1 < len(levels) else 1.0
