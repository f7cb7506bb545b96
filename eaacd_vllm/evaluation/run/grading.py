"""The one scorer. It sees log-probabilities or text, and never which method gave them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from eaacd_vllm.evaluation.data.item import Item
from eaacd_vllm.evaluation.data.tasks import Metric, Task
from eaacd_vllm.evaluation.run.asker import Reply, Score
from eaacd_vllm.evaluation.run.scoring import CUT_OFF
from eaacd_vllm.risk import Trace

_NUMBER = r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?"
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each is a word
_WORD = re.compile(rf"(?>{_NUMBER})(?![a-z])|[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]+[+#]*")
_ARTICLES = {"a", "an", "the"}


@dataclass(frozen=True)
class Outcome:
    correct: dict[Metric, bool]
    answer: str
    confidence: float  # higher where the answer is more likely right
    seconds: float
    cut_off: bool = False  # whether the right choice has a token outside a plausibility cut-off
    trace: Trace = field(default_factory=list)


def grade(task: Task, item: Item, reply: Sequence[Score] | Reply) -> Outcome:
    if isinstance(reply, Reply):
        return grade_answer(task, item, reply)
    return grade_choices(task, item, reply)


def grade_choices(task: Task, item: Item, scores: Sequence[Score]) -> Outcome:
    totals = [sum(score.logprobs) for score in scores]
    lengths: dict[Metric, list[int]] = {
        "acc": [1] * len(scores),
        "acc_norm": [len(choice) for choice in item.choices],
    }
    if task.corpus == "factor":  # its authors' own measure
        lengths["acc_token"] = [len(score.logprobs) for score in scores]
    values = {
        metric: [total / max(n, 1) for total, n in zip(totals, divisors, strict=True)]
        for metric, divisors in lengths.items()
    }
    # Strictly greater: several data sets list the right choice first, where argmax would find it.
    correct = {
        metric: all(v[item.gold] > other for i, other in enumerate(v) if i != item.gold)
        for metric, v in values.items()
    }
    ranked = sorted(zip(values[task.metric], item.choices, strict=True), reverse=True)
    return Outcome(
        correct,
        answer=ranked[0][1],
        confidence=ranked[0][0] - ranked[1][0],
        seconds=sum(score.seconds for score in scores),
        cut_off=any(logprob <= CUT_OFF for logprob in scores[item.gold].logprobs),
    )


def grade_answer(task: Task, item: Item, answer: Reply) -> Outcome:
    if task.corpus == "gsm8k":
        right = final_number(answer.text) == final_number(item.answers[0])
    else:
        right = any(contains(answer.text, gold) for gold in item.answers)
    return Outcome(
        {"acc": right}, answer.text.strip(), answer.confidence, answer.seconds, trace=answer.trace
    )


def final_number(text: str) -> Decimal | None:
    """The number after "####", or else the last one."""
    numbers = re.findall(rf"####\s*\$?({_NUMBER})", text)[:1] or re.findall(_NUMBER, text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def contains(text: str, gold: str) -> bool:
    """Whether `gold` is in `text` as whole words, apart from case, accents, punctuation and
    articles. "1.5" is not in "15", nor "no" in "not"."""
    words, wanted = _words(text), _words(gold)
    if not wanted:
        return text.strip() == gold.strip()
    if set(wanted) <= _ARTICLES:  # the answer "A"
        return words[: len(wanted)] == wanted
    have, want = (" ".join(w for w in ws if w not in _ARTICLES) for ws in (words, wanted))
    return f" {want} " in f" {have} "


def _words(text: str) -> list[str]:
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    text = re.sub(r"['’]s\b|['’]|(?<=\b[a-z])\.(?=[a-z]\b)", "", text)  # "U.S." is "US"
    return [
        f"{Decimal(word.replace(',', '')).normalize():f}" if re.fullmatch(_NUMBER, word) else word
        for word in _WORD.findall(text)
    ]
