"""How well scores tell unsupported sentences from the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.tune.grounding.examples import Example


def by_answer(examples: Sequence[Example], scores: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Each answer's source, its highest score, and whether it has an unsupported sentence."""
    keys = [(example.source, example.answer) for example in examples]
    answers, answer_of = np.unique(keys, axis=0, return_inverse=True)
    worst = np.zeros(len(answers))
    np.maximum.at(worst, answer_of, scores)
    unsupported = np.bincount(answer_of, [example.unsupported for example in examples]) > 0
    return answers[:, 0], worst, unsupported


def measures(
    examples: Sequence[Example], scores: NDArray, flagged: NDArray
) -> dict[str, Estimate | None]:
    """By their headings. Intervals allow for sentences that share a source."""

    def column(values: Any) -> NDArray:
        return np.array(list(values))

    truth, sources = column(e.unsupported for e in examples), column(e.source for e in examples)
    contradicts = column(example.contradicts for example in examples)
    words = column(example.sentence.features["new_word_share"] for example in examples)

    def auroc(values: NDArray, among: Any = slice(None)) -> Estimate | None:
        return stats.auroc(truth[among], values[among], groups=sources[among].tolist())

    def share_flagged(among: NDArray) -> Estimate | None:
        groups = sources[among].tolist()
        return stats.proportion(flagged[among].tolist(), groups) if groups else None

    answer_sources, worst, has_unsupported = by_answer(examples, scores)
    return {
        "AUROC by sentence": auroc(scores),
        "  of the share of new words alone": auroc(words),
        "  for claims that the passage lacks": auroc(scores, ~contradicts),
        "  for contradictions": auroc(scores, contradicts | ~truth),
        "AUROC by answer": stats.auroc(has_unsupported, worst, groups=answer_sources.tolist()),
        "Unsupported sentences flagged": share_flagged(truth),
        "Other sentences flagged": share_flagged(~truth),
    }
