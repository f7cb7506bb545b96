"""What an evaluation found, as it is stored in `results.json`, and its verdict."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from eaacd_vllm.client import Json
from eaacd_vllm.evaluation.data.cues import Cue
from eaacd_vllm.evaluation.data.dataset import PUBLISHED, Dataset
from eaacd_vllm.evaluation.data.tasks import Metric
from eaacd_vllm.evaluation.report import stats
from eaacd_vllm.evaluation.report.stats import Estimate, Paired
from eaacd_vllm.evaluation.run.grading import Outcome
from eaacd_vllm.evaluation.run.runner import Outcomes
from eaacd_vllm.risk import RiskModel


class ItemResult(BaseModel):
    index: int  # in the data file, from 0
    correct: dict[Metric, bool]
    answer: str
    confidence: float
    risk: float | None


class Abstention(BaseModel):
    """A risk model on the questions that it was not fitted on."""

    n: int
    auroc: Estimate | None
    auroc_of_logprob: Estimate | None
    auroc_gain: Estimate | None
    mean_risk: float  # near `error` if it is calibrated
    error: Estimate
    coverage: Estimate
    error_when_answering: Estimate | None


class MethodResult(BaseModel):
    method: str
    accuracy: dict[Metric, Estimate]
    versus_plain: dict[Metric, Paired]
    seconds_per_item: float | None  # None for a normalised task, which reuses the published scores
    cut_off: int  # items whose right choice has a token outside the plausibility cut-off
    auroc: Estimate | None  # of the method's own confidence, at telling wrong from right
    abstention: Abstention | None
    items: list[ItemResult]

    def marks(self, metric: Metric) -> list[bool]:
        return [item.correct[metric] for item in self.items]


class TaskResult(BaseModel):
    task: str
    variant: str
    cues: list[Cue]
    metric: Metric
    n: int
    n_in_file: int
    shots: int
    methods: list[MethodResult]

    @property
    def title(self) -> str:
        return f"{self.task}, {self.variant}" if self.cues else self.task

    @property
    def leaks(self) -> bool:
        return bool(self.cues) and self.variant == PUBLISHED


class Report(BaseModel):
    version: Literal[1] = 1
    model: str
    settings: Json
    methods: dict[str, Json]  # each one's options, with the server's defaults
    verdict: str
    tasks: list[TaskResult]


def summarise(data: Dataset, outcomes: Outcomes, risk: RiskModel | None = None) -> list[TaskResult]:
    return [
        TaskResult(
            task=data.task.name,
            variant=variant,
            cues=data.cues,
            metric=data.task.metric,
            n=len(data.sample),
            n_in_file=len(data.items),
            shots=len(data.shots),
            methods=[_method_result(data, variant, label, by_method, risk) for label in by_method],
        )
        for variant, by_method in outcomes.items()
    ]


def _method_result(
    data: Dataset,
    variant: str,
    label: str,
    by_method: dict[str, list[Outcome]],
    risk: RiskModel | None,
) -> MethodResult:
    outcomes = by_method[label]
    marks = {metric: [o.correct[metric] for o in outcomes] for metric in outcomes[0].correct}
    plain = by_method.get("plain", outcomes)
    fitted_on = set(risk.fitted_on if risk else ())
    items = [
        ItemResult(
            index=index,
            correct=o.correct,
            answer=o.answer,
            confidence=o.confidence,
            risk=risk.predict(o.trace)
            if risk and o.trace and data.items[index].digest not in fitted_on
            else None,
        )
        for index, o in zip(data.sample, outcomes, strict=True)
    ]
    return MethodResult(
        method=label,
        accuracy={metric: stats.proportion(mine) for metric, mine in marks.items()},
        versus_plain={
            metric: stats.compare([o.correct[metric] for o in plain], mine)
            for metric, mine in marks.items()
            if plain is not outcomes
        },
        seconds_per_item=fmean(o.seconds for o in outcomes) if variant == PUBLISHED else None,
        cut_off=sum(o.cut_off for o in outcomes),
        auroc=stats.auroc(
            [not right for right in marks[data.task.metric]], [-o.confidence for o in outcomes]
        ),
        abstention=_abstention(items, risk) if risk else None,
        items=items,
    )


def _abstention(items: list[ItemResult], model: RiskModel) -> Abstention | None:
    risks = [item.risk for item in items if item.risk is not None]
    if not risks:
        return None
    wrong = [not item.correct["acc"] for item in items if item.risk is not None]
    doubts = [-item.confidence for item in items if item.risk is not None]
    answered = [w for w, risk in zip(wrong, risks, strict=True) if not model.abstains(risk)]
    return Abstention(
        n=len(risks),
        auroc=stats.auroc(wrong, risks),
        auroc_of_logprob=stats.auroc(wrong, doubts),
        auroc_gain=stats.auroc(wrong, risks, minus=doubts),
        mean_risk=fmean(risks),
        error=stats.proportion(wrong),
        coverage=stats.proportion([not model.abstains(risk) for risk in risks]),
        error_when_answering=stats.proportion(answered) if answered else None,
    )


def verdict(tasks: Sequence[TaskResult]) -> str:
    """One sentence, from each task's own metric, on text that does not leak its answers."""
    tests = [
        (task, method, method.versus_plain[task.metric])
        for task in tasks
        for method in task.methods
        if method.versus_plain and not task.leaks
    ]
    if not tests:
        return "Only plain was run, so there is nothing to compare."
    adjusted = stats.holm([comparison.p_value for *_, comparison in tests])
    findings = [_finding(*test) for test, p in zip(tests, adjusted, strict=True) if p < stats.ALPHA]
    if findings:
        rest = "; no other difference is measurable" if len(findings) < len(tests) else ""
        return f"{'; '.join(findings)}{rest}."
    low = min(comparison.difference.low for *_, comparison in tests)
    high = max(comparison.difference.high for *_, comparison in tests)
    count = f" in {len(tests)} comparisons, allowing for their number" if len(tests) > 1 else ""
    return (
        f"There is no measurable difference from plain{count}; the intervals leave room for "
        f"anything from {100 * low:+.1f} to {100 * high:+.1f} points."
    )


def _finding(task: TaskResult, method: MethodResult, comparison: Paired) -> str:
    gain = comparison.difference.value > 0
    text = (
        f"{method.method} {'beats' if gain else 'is worse than'} plain on {task.task} "
        f"({task.metric} {comparison.difference.points} points)"
    )
    temper = next((m for m in task.methods if m.method == "temper" and m is not method), None)
    if gain and temper:
        control = stats.compare(temper.marks(task.metric), method.marks(task.metric))
        if control.difference.value <= 0 or control.p_value >= stats.ALPHA:
            return f"{text} but not the temper control"
    return text
