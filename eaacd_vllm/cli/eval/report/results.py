"""What an evaluation found, as it is stored in `results.json`.

A field with a default may be missing from a version 1 file.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import BaseModel, Field

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.stats import Estimate, Paired
from eaacd_vllm.cli.eval.data.cues import Cue
from eaacd_vllm.cli.eval.data.dataset import PUBLISHED
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Metric
from eaacd_vllm.cli.eval.run.grading import Kind
from eaacd_vllm.cli.tables.sheet import NO_GRADE, Grade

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
    outcome: Kind | None = None
    mark: Grade | None = None  # a person's
    cut: bool | None = None  # by --max-tokens

    @property
    def is_graded(self) -> bool:
        return self.outcome not in NO_GRADE

    def is_of(self, kind: Grade) -> bool | None:
        return self.outcome == kind if self.is_graded else None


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

    def correctness(self, metric: Metric) -> list[bool | None]:
        return [item.correct[metric] if item.is_graded else None for item in self.items]

    @property
    def notes(self) -> Iterator[str]:
        if self.cut_off:
            yield (
                f"in {self.cut_off} items the right choice has a token outside the plausibility "
                "cut-off. Each such token scores -9999; :plausibility=0 turns the cut-off off."
            )
        if empty := sum(
            not item.answer and not item.mark and item.is_graded for item in self.items
        ):
            yield (
                f"{empty} answers were empty, and count as {'made up' if self.made_up else 'wrong'}"
                ". --chat, --shots or --template may suit the model better."
            )
        if lost := sum(
            bool(item.cut) and item.is_graded and not item.correct["acc"] for item in self.items
        ):
            yield f"{lost} of the failed answers were cut off by --max-tokens."
        if self.cut_short and (unknown := sum(item.cut is None for item in self.items)):
            yield f"the journal does not say whether {unknown} of the answers were cut off."
        kinds = Counter(item.outcome for item in self.items)
        if kinds["ungraded"]:
            yield (
                f"{kinds['ungraded']} replies are ungraded, since the grader was in doubt: mark "
                "them in items.csv. Rates leave them out, and intervals allow for any grade."
            )
        if kinds["too long"]:
            yield (
                f"{kinds['too long']} prompts were too long for the server, and count like "
                "ungraded replies. Raise its --max-model-len, or cut them with --max-context."
            )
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
    """On the measured share, not its interval, so that anyone can check it by counting."""

    task: str
    method: str
    flag: str
    limit: float
    value: float  # of all replies
    at_most: float | None = None  # if those without a grade counted too

    @classmethod
    def of(cls, task: TaskResult, method: MethodResult, flag: str, limit: float) -> Self:
        hits = method.correctness(task.metric)
        if flag == "--max-made-up":
            hits = [item.is_of("made up") for item in method.items]
        value, at_most = hits.count(True) / task.n, (task.n - hits.count(False)) / task.n
        names = {"task": task.title, "method": method.method, "flag": flag}
        return cls(**names, limit=limit, value=value, at_most=at_most)

    @property
    def passed(self) -> bool | None:
        """None if that depends on the replies without a grade."""
        ends = self.value, self.at_most or self.value
        is_floor = self.flag == "--fail-under"
        least, most = (end >= self.limit if is_floor else end <= self.limit for end in ends)
        return least if least == most else None

    def __str__(self) -> str:
        what = "correct" if self.flag == "--fail-under" else "made up"
        where = "" if self.task == "custom" else f" on {self.task}"
        result = {True: "Passed", False: "Failed", None: "Undecided"}[self.passed]
        share = " to ".join(
            f"{end:.1%}" for end in sorted({self.value, self.at_most or self.value})
        )
        return (
            f"{result} {self.flag} {100 * self.limit:g}%: "
            f"{share} of {self.method}'s replies{where} are {what}."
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
    entailment: str | None = None  # the entailment model, if that did
    verdict: str
    gates: list[LimitCheck] = []
    warnings: list[str] = []
    tasks: list[TaskResult]

    @property
    def failure(self) -> str:
        """What to call a reply that is neither right nor declined. Matching cannot show that it
        was made up."""
        if not (self.judge or self.entailment):
            return "matched no accepted answer"
        return "judged made up" if self.tasks[-1].methods[0].made_up else "judged wrong"

    @property
    def counts(self) -> list[str]:
        """Plain sentences for each task."""
        return [self._counts(task) for task in self.tasks if not task.leaks]

    @property
    def grading(self) -> str:
        if all(task.asked and task.asked[0].choices for task in self.tasks):
            return "The choice that the model scores highest is its reply."
        how = "Replies were graded by matching text, which fails a true reply in other words."
        if model := self.judge or self.entailment:
            how = f"The model {model} graded the replies, and may be mistaken."
        how += " Your own marks in items.csv can correct that."
        if any(task.methods[0].made_up for task in self.tasks):
            return how
        return f"{how} Declines and made-up answers were not looked for: see --unanswerable."

    def _counts(self, task: TaskResult) -> str:
        first, *others = task.methods
        where = "" if task.task == "custom" else f" on {task.title}"
        kinds = Counter(item.outcome for item in first.items)
        failure = "wrong" if task.asked and task.asked[0].choices else self.failure
        failure = f"that {failure}" if failure.startswith("matched") else failure
        parts = [
            f"{kinds['right']} right",
            *[f"{kinds['declined']} declined"] * bool(first.made_up),
            f"{kinds['made up'] + kinds['wrong']} {failure}",
            *(f"{count} {kind}" for kind, count in kinds.items() if kind in NO_GRADE),
        ]
        text = (
            f"With {first.method} decoding{where}, the {task.n} replies were "
            f"{', '.join(parts[:-1])} and {parts[-1]}."
        )
        if 0 < len(others) < 4:
            rights = (
                f"{m.method} got {sum(i.outcome == 'right' for i in m.items)}" for m in others
            )
            text += f" Against those {kinds['right']} right, {' and '.join(rights)}."
        accuracy = first.accuracy[task.metric]
        if accuracy.high - accuracy.low > _TOO_WIDE:
            text += (
                f" That is too few grades to tell much: over many such questions, anything from "
                f"{accuracy.low:.0%} to {accuracy.high:.0%} could be correct."
            )
        return text
