"""What an evaluation found, as it is stored in `results.json`.

A field with a default may be missing from a version 1 file.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.stats import Estimate, Paired
from eaacd_vllm.cli.eval.data.cues import Cue
from eaacd_vllm.cli.eval.data.dataset import PUBLISHED
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Metric
from eaacd_vllm.cli.tables.sheet import Grade

KINDS: tuple[Grade, ...] = ("right", "declined", "made up")
_TOO_WIDE = 0.25  # an interval that spans more than this share says little


class ItemResult(BaseModel):
    index: int  # in the data file, from 0
    correct: dict[Metric, bool]
    answer: str
    confidence: float
    risk: float | None
    id: str = ""  # the user's, or else the item's number in the file
    group: int = Field(default_factory=lambda fields: fields["index"])  # see `stats`
    outcome: Grade | None = None
    mark: Grade | None = None  # a person's
    cut: bool | None = None  # by --max-tokens


class Breakdown(BaseModel):
    """The replies to the answerable questions, or to the others."""

    n: int
    counts: dict[Grade, int]
    shares: dict[Grade, Estimate]


class Tradeoff(BaseModel):
    """What answering below one threshold does."""

    threshold: float
    answered: int
    wrong: int  # of those
    coverage: Estimate
    error: Estimate | None
    right_declined: int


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
    threshold: float | None = None
    error_rate: float | None = None  # what the threshold was chosen for
    confidence: float | None = None  # with which that is guaranteed
    tradeoffs: list[Tradeoff] = []


class MethodResult(BaseModel):
    method: str
    accuracy: dict[Metric, Estimate]
    versus_plain: dict[Metric, Paired]
    seconds_per_item: float | None  # None for a normalised task, which reuses the published scores
    cut_off: int  # items whose right choice has a token outside the plausibility cut-off
    auroc: Estimate | None  # of the method's own confidence, at telling wrong from right
    abstention: Abstention | None
    cut_short: Estimate | None = None  # the share of answers that --max-tokens ended
    # Only where declines are looked for.
    made_up: Estimate | None = None
    made_up_versus_plain: Paired | None = None
    outcomes: dict[str, Breakdown] = {}  # "answerable" and "unanswerable"
    items: list[ItemResult]

    def correctness(self, metric: Metric) -> list[bool]:
        return [item.correct[metric] for item in self.items]

    @property
    def notes(self) -> Iterator[str]:
        if self.cut_off:
            yield (
                f"in {self.cut_off} items the right choice has a token outside the plausibility "
                "cut-off. Each such token scores -9999; :plausibility=0 turns the cut-off off."
            )
        if empty := sum(not item.answer and not item.mark for item in self.items):
            yield (
                f"{empty} answers were empty, and count as {'made up' if self.made_up else 'wrong'}"
                ". --chat, --shots or --template may suit the model better."
            )
        if lost := sum(bool(item.cut) and not item.correct["acc"] for item in self.items):
            yield f"{lost} of the failed answers were cut off by --max-tokens."
        if self.cut_short and (unknown := sum(item.cut is None for item in self.items)):
            yield f"the journal does not say whether {unknown} of the answers were cut off."
        if marked := sum(bool(item.mark) for item in self.items):
            yield f"{marked} replies count as they were marked in items.csv."


class TaskResult(BaseModel):
    task: str
    variant: str
    cues: list[Cue]
    metric: Metric
    n: int  # replies of each method
    samples: int = 1  # of those, to each question
    n_in_file: int
    shots: int
    template: str = ""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    methods: list[MethodResult]
    asked: list[Item] = Field(default=[], exclude=True)  # for the page and the sheet

    @property
    def groups(self) -> list[int]:
        return [item.group for item in self.methods[0].items]

    @property
    def n_asked(self) -> int:
        return self.n // self.samples

    @property
    def n_groups(self) -> int:
        return len(set(self.groups))

    def by_item(self) -> Iterator[tuple[Item, dict[str, ItemResult]]]:
        """Each question with its replies by method, in the file's order."""
        for at in sorted(range(self.n), key=lambda at: self.methods[0].items[at].index):
            yield self.asked[at], {method.method: method.items[at] for method in self.methods}

    @property
    def marked_replies(self) -> set[str]:
        return {
            item.reply_key(reply.answer)
            for method in self.methods
            for item, reply in zip(self.asked, method.items, strict=True)
            if reply.mark
        }

    @property
    def title(self) -> str:
        return f"{self.task}, {self.variant}" if self.cues else self.task

    @property
    def leaks(self) -> bool:
        return bool(self.cues) and self.variant == PUBLISHED


class LimitCheck(BaseModel):
    task: str
    method: str
    flag: str
    limit: float
    value: float

    @property
    def passed(self) -> bool:
        return self.value >= self.limit if self.flag == "--fail-under" else self.value <= self.limit

    def __str__(self) -> str:
        what = "correct" if self.flag == "--fail-under" else "made up"
        where = "" if self.task == "custom" else f" on {self.task}"
        return (
            f"{'Passed' if self.passed else 'Failed'} {self.flag} {100 * self.limit:g}%: "
            f"{100 * self.value:.1f}% of {self.method}'s replies{where} are {what}."
        )


class Report(BaseModel):
    version: Literal[1] = 1
    model: str
    dtype: str | None = None
    fingerprint: str | None = None  # `Origin.build`
    weights: str | None = None
    settings: Json
    methods: dict[str, Json]  # each one's options, with the server's defaults
    judge: str | None = None  # the model that graded, in place of matching text
    verdict: str
    gates: list[LimitCheck] = []
    warnings: list[str] = []
    tasks: list[TaskResult]

    @property
    def failure(self) -> str:
        """What to call a reply that is neither right nor declined. Matching cannot show that it
        was made up."""
        return "judged wrong" if self.judge else "matched no accepted answer"

    @property
    def counts(self) -> list[str]:
        """A plain sentence for each task, on its first method."""
        return [self._counts(task) for task in self.tasks if not task.leaks]

    @property
    def grading(self) -> str:
        if all(task.asked and task.asked[0].choices for task in self.tasks):
            return "The choice that the model scores highest is its reply."
        if self.judge:
            return f"The model {self.judge} graded the replies, and may be mistaken."
        return (
            "Replies were graded by matching text, which fails a true reply in other words. "
            "--judge, or your own marks in items.csv, can correct that."
        )

    def _counts(self, task: TaskResult) -> str:
        method, where = task.methods[0], "" if task.task == "custom" else f" on {task.title}"
        kinds = Counter(item.outcome for item in method.items)
        parts = [
            f"{kinds['right']} right",
            *[f"{kinds['declined']} declined"] * bool(method.made_up),
        ]
        failure = "wrong" if task.asked and task.asked[0].choices else self.failure
        failure = f"that {failure}" if failure.startswith("matched") else failure
        text = (
            f"With {method.method} decoding{where}, the {task.n} replies were "
            f"{', '.join(parts)} and {kinds['made up'] + kinds['wrong']} {failure}."
        )
        accuracy = method.accuracy[task.metric]
        if accuracy.high - accuracy.low > _TOO_WIDE:
            text += (
                f" That is too few to tell much: over many such questions, anything from "
                f"{accuracy.low:.0%} to {accuracy.high:.0%} could be correct."
            )
        return text
