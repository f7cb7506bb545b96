"""From graded replies to the figures of a report."""

from collections.abc import Callable
from itertools import compress
from statistics import fmean

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.eval.data.dataset import PUBLISHED, Dataset
from eaacd_vllm.cli.eval.report.results import (
    KINDS,
    Abstention,
    Breakdown,
    ItemResult,
    MethodResult,
    TaskResult,
    Tradeoff,
)
from eaacd_vllm.cli.eval.run.asker import Reply
from eaacd_vllm.cli.eval.run.grading import Outcome
from eaacd_vllm.cli.eval.run.runner import Outcomes
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.risk.model import RiskModel, features

_THRESHOLDS = (0.01, 0.02, 0.05, *(tenths / 10 for tenths in range(1, 10)), 0.95, 1.0)


def risk_of(model: RiskModel, reply: Reply) -> float:
    values = features(reply.trace)
    if model.probe:  # a score in the trace is from the server's own probe, which may be another
        state = reply.hidden_means[model.probe.layer]
        if len(state) != len(model.probe.weights):
            raise UserError(
                f"The risk model's probe has {len(model.probe.weights)} weights, and this model's "
                f"hidden states have {len(state)} values."
            )
        values["probe"] = float(state.astype(float) @ model.probe.weights)
    return model.from_features(values)


def summarise(data: Dataset, outcomes: Outcomes, risk: RiskModel | None = None) -> list[TaskResult]:
    return [
        TaskResult(
            task=data.task.name,
            variant=variant,
            cues=data.cues,
            metric=data.task.metric,
            n=len(data.sample),
            samples=len(data.sample) // data.n_asked,
            n_in_file=data.n_in_file,
            shots=len(data.shots),
            template=data.task.template,
            max_tokens=data.task.max_tokens,
            stop=data.task.stop,
            methods=_against_plain(
                [_method_result(data, variant, *each, risk) for each in by_method.items()]
            ),
            asked=[data.variants[variant][index] for index in data.sample],
        )
        for variant, by_method in outcomes.items()
    ]


def _method_result(
    data: Dataset,
    variant: str,
    label: str,
    outcomes: list[Outcome],
    risk: RiskModel | None,
) -> MethodResult:
    groups = data.groups
    fitted_on = set(risk.fitted_on if risk else ())
    items = [
        ItemResult(
            index=index,
            id=data.items[index].id or str(index + 1),
            group=group,
            correct=o.correct,
            outcome=o.kind,
            mark=o.mark,
            cut=o.reply.cut,
            answer=o.reply.text,
            confidence=o.reply.confidence,
            risk=risk_of(risk, o.reply)
            if risk and o.reply.trace and fitted_on.isdisjoint(data.items[index].digests())
            else None,
        )
        for index, group, o in zip(data.sample, groups, outcomes, strict=True)
    ]
    graded = [item for item in items if item.is_graded]
    seconds = fmean(o.reply.seconds for o in outcomes)
    result = MethodResult(
        method=label,
        accuracy={},
        versus_plain={},
        seconds_per_item=seconds if variant == PUBLISHED else None,
        cut_off=sum(o.cut_off for o in outcomes),
        cut_short=_share([item for item in items if item.cut is not None], lambda item: item.cut),
        auroc=stats.auroc(
            [not item.correct[data.task.metric] for item in graded],
            [-item.confidence for item in graded],
            groups=[item.group for item in graded],
        ),
        abstention=_abstention(items, risk) if risk else None,
        items=items,
    )
    for metric in outcomes[0].correct:
        result.accuracy[metric] = stats.proportion(result.correctness(metric), groups)
    if data.task.unanswerable:
        result.made_up = stats.proportion([item.is_of("made up") for item in items], groups)
        for name, answerable in (("answerable", True), ("unanswerable", False)):
            if part := [it for it in items if data.items[it.index].answerable == answerable]:
                result.outcomes[name] = _breakdown(part)
    return result


def _against_plain(methods: list[MethodResult]) -> list[MethodResult]:
    """Fills in each method's comparisons. Plain is first if it ran."""
    plain, groups = methods[0], [item.group for item in methods[0].items]
    for method in methods[1:] if plain.method == "plain" else ():
        for metric in method.accuracy:
            pair = plain.correctness(metric), method.correctness(metric)
            method.versus_plain[metric] = stats.compare(*pair, groups)
        if method.made_up:
            theirs, mine = ([it.is_of("made up") for it in m.items] for m in (plain, method))
            method.made_up_versus_plain = stats.compare(theirs, mine, groups)
    return methods


def _share(items: list[ItemResult], test: Callable[[ItemResult], object]) -> Estimate | None:
    groups = [item.group for item in items]
    return stats.proportion([bool(test(item)) for item in items], groups) if items else None


def _breakdown(items: list[ItemResult]) -> Breakdown:
    groups = [item.group for item in items]
    hits = {kind: [item.is_of(kind) for item in items] for kind in KINDS}
    return Breakdown(
        n=len(items),
        counts={kind: found.count(True) for kind, found in hits.items()},
        shares={kind: stats.proportion(found, groups) for kind, found in hits.items()},
    )


def _abstention(items: list[ItemResult], model: RiskModel) -> Abstention | None:
    """An ungraded answer counts as wrong, as it does for the certified threshold."""
    risks = [item.risk for item in items if item.risk is not None]
    if not risks:
        return None
    items = [item for item in items if item.risk is not None]
    wrong, groups = [not item.correct["acc"] for item in items], [item.group for item in items]
    doubts = [-item.confidence for item in items]
    chosen = _tradeoff(items, model.threshold)
    # Of thresholds that answer the same questions, the lowest speaks for all.
    distinct = {row.answered: row for row in (_tradeoff(items, t) for t in reversed(_THRESHOLDS))}
    rows = [row for count, row in distinct.items() if count not in (0, chosen.answered)]
    return Abstention(
        n=len(risks),
        auroc=stats.auroc(wrong, risks, groups=groups),
        auroc_of_logprob=stats.auroc(wrong, doubts, groups=groups),
        auroc_gain=stats.auroc(wrong, risks, minus=doubts, groups=groups),
        mean_risk=fmean(risks),
        error=stats.proportion(wrong, groups),
        coverage=chosen.coverage,
        error_when_answering=chosen.error,
        threshold=model.threshold,
        error_rate=model.error_rate,
        confidence=model.confidence,
        tradeoffs=sorted([chosen, *rows], key=lambda row: row.threshold),
    )


def _tradeoff(items: list[ItemResult], threshold: float) -> Tradeoff:
    answers = [item.risk is not None and item.risk < threshold for item in items]
    answered = list(compress(items, answers))
    right = sum(item.correct["acc"] for item in answered)
    return Tradeoff(
        threshold=threshold,
        answered=len(answered),
        wrong=len(answered) - right,
        coverage=stats.proportion(answers, [item.group for item in items]),
        error=_share(answered, lambda item: not item.correct["acc"]),
        right_declined=sum(item.correct["acc"] for item in items) - right,
    )
