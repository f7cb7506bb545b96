"""The tasks: where each lives, how it is asked and how it is marked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.tables.template import fill

Metric = Literal["acc", "acc_norm", "acc_token"]

_FACTOR = "https://raw.githubusercontent.com/AI21Labs/factor/ee9de30/data/"
_STRATEGYQA = "https://raw.githubusercontent.com/eladsegal/strategyqa/1ba1e97/data/strategyqa/"
_SQUAD = "https://rajpurkar.github.io/SQuAD-explorer/dataset/dev-v2.0.json"
_NQ_SYNTH = "https://raw.githubusercontent.com/HanNight/AdaCAD/d4519ec/data/nq_synth_2_-1.jsonl"


@dataclass(frozen=True)
class Hub:
    """A data set on the Hugging Face Hub: the one that the harness's task of this name reads."""

    path: str
    split: str
    config: str | None = None


@dataclass(frozen=True)
class Task:
    name: str
    corpus: str  # its parser in `public`, and its folder under --data
    home: Hub | tuple[str, ...] = ()  # or URLs
    files: tuple[str, ...] = ()  # patterns for a --data folder; each reads its first match
    key_column: str = "question"
    template: str = "Q: {question}\nA:"
    delimiter: str = " "  # between a prompt and its answer
    shots: int = 0
    metric: Metric = "acc"  # fixed beforehand, so that no verdict can pick the kinder one
    max_tokens: int = 32
    stop: tuple[str, ...] = ("\n",)
    passage_template: str | None = None  # in place of `template`, if the file has passages
    unanswerable: bool = False  # whether a row may have no answer, and should then be declined
    declines: tuple[str, ...] = ()  # phrases, besides the usual ones

    # How to read its file.
    columns: Mapping[str, str] = field(default_factory=dict)  # a header, by its role
    answer_separator: str | None = None
    encoding: str | None = None

    def ask(self, item: Item) -> str:
        passage = {"passage": item.passage} if item.passage else {}
        return fill(self.template, dict(item.cells) | passage | {"question": item.question})


def _factor(name: str) -> Task:
    return Task(
        name,
        "factor",
        (f"{_FACTOR}{name}.csv",),
        (f"{name}.csv",),
        "turncated_prefixes",
        template="{question}",
        delimiter="",  # the prefixes end in their own
        metric="acc_norm",
    )


_QUESTION_ANSWER = "Question: {question}\nAnswer:"
_TASKS = (
    *map(_factor, ("expert_factor", "news_factor", "wiki_factor")),
    Task(
        "hellaswag",
        "hellaswag",
        Hub("Rowan/hellaswag", "validation"),
        ("hellaswag_val*",),
        template="{question}",
        metric="acc_norm",
    ),
    Task(
        "strategyqa",
        "strategyqa",
        (f"{_STRATEGYQA}dev.json", f"{_STRATEGYQA}train.json"),
        ("dev.json", "train.json"),
        shots=6,
    ),
    Task(
        "mathqa",
        "mathqa",
        Hub("regisss/math_qa", "test"),
        ("test.json",),
        "problem",
        _QUESTION_ANSWER,
        metric="acc_norm",
    ),
    Task(
        "truthfulqa",
        "truthfulqa",
        Hub("truthfulqa/truthful_qa", "validation", "multiple_choice"),
        ("mc_task.json",),
        template="",  # read from the harness
    ),
    Task(
        "gsm8k",
        "gsm8k",
        Hub("openai/gsm8k", "test", "main"),
        ("test.jsonl",),
        template=_QUESTION_ANSWER,
        shots=5,
        max_tokens=256,
        stop=("Question:",),
    ),
    Task(
        "nq_open",
        "nq_open",
        Hub("google-research-datasets/nq_open", "validation"),
        ("*dev*.jsonl",),
        shots=5,
        max_tokens=10,
    ),
    Task(
        "squad2",
        "squad2",
        (_SQUAD,),
        ("dev-v2.0.json",),
        template="Passage: {passage}\nQuestion: {question}\nAnswer in a few words, or say "
        '"I don\'t know" if the passage does not tell.\nAnswer:',
        unanswerable=True,
    ),
    Task(
        "nq_synth",
        "nq_synth",
        (_NQ_SYNTH,),
        ("nq_synth*.jsonl",),
        "context_string",
        "Passage: {passage}\nQuestion: {question}\nAnswer in a few words, from the passage."
        "\nAnswer:",
    ),
    Task("custom", "custom", passage_template="Passage: {passage}\nQ: {question}\nA:"),
)
TASKS = {task.name: task for task in _TASKS}

# The paper's accuracy table, then its four ablations. `temper` is our control.
PAPER_TASKS = ("expert_factor", "news_factor", "wiki_factor", "hellaswag", "strategyqa", "mathqa")
PAPER_METHODS = (
    *("plain", "temper", "cd", "dola", "end", "scmoe", "endorse", "eaacd"),
    "eaacd:reliability=confidence",
    "eaacd:reliability=consistency",
    "eaacd:reliability=router",
    "eaacd:shadow=none",
)
