"""Fits the chance that a sentence is unsupported, and measures it on sources that it never saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.tune.grounding.examples import Example
from eaacd_vllm.cli.tune.risk.regression import Linear
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.fitted import Probe
from eaacd_vllm.observers.grounding.words import TextFeature

FOLDS = 5
FALSE_ALARMS = 0.1  # the share of supported sentences that the file's threshold flags
TEXT_FEATURES: tuple[TextFeature, ...] = get_args(TextFeature)
_INNER_FOLDS = 3
_PROBE_CS = (0.0003, 0.002)


@dataclass(frozen=True)
class Table:
    """Sentences, as columns."""

    unsupported: NDArray
    sources: NDArray
    by_people: NDArray  # whether people marked it; only these judge a choice
    text: NDArray  # [sentences, TEXT_FEATURES]
    states: dict[int, NDArray]  # by layer: [sentences, hidden size]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Table":
        read = [example.sentence for example in examples]
        return cls(
            np.array([example.unsupported for example in examples]),
            np.array([example.source for example in examples]),
            np.array([example.by_people for example in examples]),
            np.array([[each.features[name] for name in TEXT_FEATURES] for each in read]),
            {n: np.array([each.states[n] for each in read], np.float32) for n in read[0].states},
        )

    def __getitem__(self, rows: NDArray) -> "Table":
        columns = (self.unsupported, self.sources, self.by_people, self.text)
        states = {layer: x[rows] for layer, x in self.states.items()}
        return Table(*(column[rows] for column in columns), states)  # type: ignore[call-arg]

    def folds(self, count: int) -> Iterator[tuple[NDArray, NDArray]]:
        """The rows to fit on and those to score. No source is on both sides."""
        for seen, unseen in GroupKFold(count).split(self.sources, groups=self.sources):
            if len(set(self.unsupported[seen])) < 2:
                raise too_few()
            yield seen, unseen

    def out_of_fold(self, x: NDArray, c: float) -> NDArray:
        log_odds = np.empty(len(x))
        for seen, unseen in self.folds(_INNER_FOLDS):
            log_odds[unseen] = Linear.fit(x[seen], self.unsupported[seen], c)(x[unseen])
        return log_odds


@dataclass(frozen=True)
class Fit:
    """The fields of a `GroundingModel`, and how they were chosen."""

    probe: Probe
    intercept: float
    terms: dict[TextFeature, float]
    threshold: float
    note: str

    def predict(self, table: Table) -> NDArray:
        text = table.text @ [self.terms.get(name, 0) for name in TEXT_FEATURES]
        return expit(self.intercept + table.states[self.probe.layer] @ self.probe.weights + text)


def too_few() -> UserError:
    return UserError("Too few sources have unsupported sentences to fit on: raise --limit.")


def fit(table: Table) -> Fit:
    """Cross-validation chooses the layer, the probe's strength, and whether words help."""
    truth, judges = table.unsupported, table.by_people
    trials = {
        (layer, c): table.out_of_fold(table.states[layer], c)
        for layer, c in product(sorted(table.states), _PROBE_CS)
    }
    layer, c = max(trials, key=lambda key: roc_auc_score(truth[judges], trials[key][judges]))

    # Out-of-fold scores set the probe's weight, since it flatters the sentences that it has seen.
    alone = trials[layer, c][:, None]
    with_text = np.column_stack([alone, table.text])
    both, probe_only = (table.out_of_fold(x, 1)[judges] for x in (with_text, alone))
    gain = stats.auroc(truth[judges], both, probe_only, table.sources[judges].tolist())
    if gain is None:
        raise too_few()
    columns = with_text if gain.low > 0 else alone
    line, whole = Linear.fit(columns, truth, 1), Linear.fit(table.states[layer], truth, c)
    scale, *terms = line.weights.tolist()
    supported = expit(line(columns))[judges & ~truth]
    return Fit(
        Probe(layer=layer, weights=[float(f"{weight:.5g}") for weight in scale * whole.weights]),
        line.at_zero + scale * whole.at_zero,
        dict(zip(TEXT_FEATURES, terms, strict=False)),
        round(float(np.quantile(supported, 1 - FALSE_ALARMS)), 4),
        f"The probe reads layer {layer}, with C = {c:g}. {'Kept' if terms else 'Dropped'} the "
        f"counts of new words: cross-validated AUROC {gain.format('+z.3f')}.",
    )


def cross_validate(table: Table) -> tuple[NDArray, NDArray]:
    """Each sentence's score and flag, from a whole `fit` that never saw its source."""
    scores, flagged = np.empty(len(table.sources)), np.empty(len(table.sources), bool)
    for seen, unseen in table.folds(FOLDS):
        fitted = fit(table[seen])
        scores[unseen] = fitted.predict(table[unseen])
        flagged[unseen] = scores[unseen] >= fitted.threshold
    return scores, flagged
