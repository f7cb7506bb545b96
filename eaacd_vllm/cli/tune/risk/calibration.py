"""`eaacd tune --risk`: fit on some questions, and certify a threshold on others."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.eval.data import repeats
from eaacd_vllm.cli.eval.data.dataset import PUBLISHED, Dataset
from eaacd_vllm.cli.eval.report.results import Abstention
from eaacd_vllm.cli.eval.report.summary import risk_of, summarise
from eaacd_vllm.cli.eval.run.asker import Reply
from eaacd_vllm.cli.eval.run.contenders import Contender
from eaacd_vllm.cli.eval.run.grading import Outcome
from eaacd_vllm.cli.eval.run.runner import Outcomes, TaskRunner
from eaacd_vllm.cli.tune.risk import regression
from eaacd_vllm.cli.tune.risk.guarantee import Guarantee, Judged
from eaacd_vllm.cli.tune.search import Tuned, halves
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.risk.model import RiskModel, features, shaping_options
from eaacd_vllm.options import parse_options

_FEWEST = 4 * regression.FOLDS - 1
_FAIR_TRIAL = 1000  # questions; with fewer, a fit's failure says little about the task


def check(data: Dataset, fewest: int = _FEWEST) -> None:
    """Refuse what could not be fitted on, whatever the answers."""
    if data.multiple_choice:
        raise UserError("--risk judges generated answers: give it open questions, without choices.")
    if (count := len(set(data.groups))) < fewest:
        raise UserError(
            f"A risk model needs at least {fewest} different questions, not {count}, and "
            "hundreds to be of use; those that share a passage count as one."
        )


def split(data: Dataset) -> tuple[Dataset, Dataset]:
    """The questions to fit on, and those to hold out."""
    check(data)
    fitting, held_out = (replace(data, sample=half) for half in halves(data))
    return fitting, held_out


def pair(data: Dataset, other: Dataset, warn: Warn) -> tuple[Dataset, Dataset]:
    """To fit on `data` and hold out `other`, which takes `data`'s examples for its prompts."""
    check(data, 2 * regression.FOLDS)
    if other.multiple_choice or other.task.template != data.task.template:
        raise UserError("--held-out must have the same kind of questions, and columns, as --data.")
    offset = len(other.items)
    seen = [offset + index for index in (*data.sample, *data.shots)]
    groups = repeats.groups(other.items + data.items, seen + other.sample)
    known, theirs = set(groups[: len(seen)]), groups[len(seen) :]
    fresh = [index for index, group in zip(other.sample, theirs, strict=True) if group not in known]
    if not fresh:
        raise UserError("Every question of --held-out shares its text or its passage with --data.")
    if shared := len(other.sample) - len(fresh):
        warn(f"leaving out {shared} of --held-out: they share a question or passage with --data.")
    items = other.items + [data.items[index] for index in data.shots]
    shots = [*range(offset, len(items))]
    return data, Dataset(data.task, {PUBLISHED: items}, [], shots, fresh, borrowed=len(shots))


def tune(
    runner: TaskRunner,
    fitting: Dataset,
    held_out: Dataset,
    method: Contender,
    error_rate: float,
    confidence: float,
) -> Tuned:
    info = runner.client.info

    def ask(data: Dataset) -> Outcomes:
        return runner.run(data, [method], traced=True, layers=info.risk_layers)

    answers, wrong, groups = _answered(fitting, ask(fitting)[PUBLISHED][method.label], fit=True)
    hidden = {
        layer: np.array([each.hidden_means[layer] for each in answers], dtype=float)
        for layer in info.risk_layers
    }
    fit = regression.fit([features(x.trace) for x in answers], wrong, groups.tolist(), hidden)
    for note in fit.notes:
        print(note)
    fitted = Judged(fit.risks, wrong, groups)
    parts = repeats.varying_parts(fitting.items)
    digests = set().union(*(fitting.items[index].digests(parts) for index in fitting.sample))
    model = RiskModel(
        version=3,
        model=info.model,
        fingerprint=info.fingerprint,
        method=method.label,
        options=shaping_options(parse_options(method.options_on(runner.client))),
        intercept=fit.intercept,
        terms=fit.terms,
        error_rate=error_rate,
        confidence=confidence,
        threshold=0,
        probe=fit.probe,
        temperature=runner.sampling.temperature,
        longest_answer=max(len(each.trace) for each in answers),
        fitted_on=sorted(digests),
    )

    outcomes = ask(held_out)
    graded = outcomes[PUBLISHED][method.label]
    answers, wrong, groups = _answered(held_out, graded)
    fresh = Judged(np.array([risk_of(model, each) for each in answers]), wrong, groups)
    guarantee = Guarantee(fitted, fresh, confidence)
    model = model.model_copy(update={"threshold": guarantee.threshold(error_rate)})
    tasks = summarise(held_out, outcomes, model)
    if model.threshold and (found := tasks[0].methods[0].abstention):
        verdict = promise(model, found)
    else:
        questions = fitting.n_asked + held_out.n_asked
        verdict = shortfall(guarantee, error_rate, confidence, questions)
    if ungraded := sum(o.kind == "ungraded" for o in graded if o.reply.trace):
        verdict += f" {ungraded} ungraded answers count as wrong here until you mark them."
    return Tuned(method, model.model_dump(), verdict, tasks)


def _answered(
    data: Dataset, outcomes: Sequence[Outcome], fit: bool = False
) -> tuple[list[Reply], NDArray, NDArray]:
    """Those with a trace, whether each is wrong, and its group. The rest are always declined.
    An ungraded answer is left out of a `fit`, and else is wrong, so that the guarantee holds."""
    kept = [
        at
        for at, outcome in enumerate(outcomes)
        if outcome.reply.trace and not (fit and outcome.kind == "ungraded")
    ]
    wrong = np.array([not outcomes[at].correct["acc"] for at in kept], dtype=bool)
    return [outcomes[at].reply for at in kept], wrong, np.array(data.groups)[kept]


def promise(model: RiskModel, found: Abstention) -> str:
    assert model.confidence
    return (
        f"With {100 * model.confidence:g}% confidence, at most {100 * model.error_rate:g}% of the "
        f"answers with a risk below {model.threshold:.3f} are wrong, for traffic like these "
        f"questions. That answers {100 * found.coverage.value:.1f}% of {found.n} held-out "
        f"questions; {100 * found.error.value:.1f}% are wrong without abstaining."
    )


def shortfall(guarantee: Guarantee, error_rate: float, confidence: float, questions: int) -> str:
    """Why nothing is certified, and the two ways out."""
    if growth := guarantee.growth_needed(error_rate):
        more = f"That would take roughly {_rounded((growth - 1) * questions):,} more questions."
    elif questions < _FAIR_TRIAL:
        more = (
            "Even its safest answers look wrong too often, but a fit improves with its data: try "
            f"at least {_rounded(_FAIR_TRIAL - questions):,} more questions."
        )
    else:
        more = "Even its safest answers are wrong too often: more questions are unlikely to help."
    lowest = guarantee.lowest_rate()
    other = f" These questions can certify --error-rate {lowest:g}." if lowest < 1 else ""
    return (
        f"No threshold keeps the error rate within {100 * error_rate:g}% with "
        f"{100 * confidence:g}% confidence, so this model always abstains. {more}{other}"
    )


def _rounded(count: float) -> int:
    """Up, to two digits."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return unit * math.ceil(count / unit)
