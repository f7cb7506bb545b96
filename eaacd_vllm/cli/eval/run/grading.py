"""The one scorer. It sees log-probabilities or text, and never which method gave them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal, Protocol

from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.prompts import CUT_OFF
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Metric, Task
from eaacd_vllm.cli.eval.run.asker import Reply, Score
from eaacd_vllm.cli.eval.run.declines import guesses, without_declines
from eaacd_vllm.cli.tables.sheet import Grade, Marks

_NUMBER = r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?"
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each is a word
_WORD = re.compile(rf"(?>{_NUMBER})(?![a-z])|[{_IDEOGRAPHS}]|[^\W_{_IDEOGRAPHS}]+[+#]*")
_ARTICLES = {"a", "an", "the"}

Kind = Grade | Literal["ungraded", "too long"]


class Grader(Protocol):
    """Grades replies to open questions, in place of matching their text."""

    model: str

    def verdict(self, item: Item, reply: str, journal: Journal) -> Kind: ...


@dataclass(frozen=True)
class Outcome:
    correct: dict[Metric, bool]  # declining is correct where there is no answer
    kind: Kind  # where declines are looked for, never "wrong"
    reply: Reply  # of choices: the best one, with its lead over the next as the confidence
    cut_off: bool = False  # whether the right choice has a token outside a plausibility cut-off
    mark: Grade | None = None  # a person's, which `correct` and `kind` follow


def grade(
    task: Task,
    item: Item,
    reply: Sequence[Score] | Reply | None,
    marks: Marks,
    verdict: Callable[[Item, str], Kind] | None = None,
) -> Outcome:
    """A person's mark comes first, then a grader's `verdict`, and else the text is matched."""
    if reply is None:
        return Outcome(dict.fromkeys(_metrics(task, item), False), "too long", Reply("", 0, 0))
    if isinstance(reply, Reply):
        is_marked = item.reply_key(reply.text.strip()) in marks
        said = verdict(item, reply.text) if verdict and not is_marked else None
        outcome = grade_answer(task, item, reply, said)
    else:
        outcome = grade_choices(task, item, reply)
    if not (mark := marks.get(item.reply_key(outcome.reply.text))):
        return outcome
    kind: Kind = mark
    if not task.unanswerable:
        kind = "right" if mark == "right" else "wrong"
    elif mark in ("right", "wrong") and outcome.correct["acc"] == (mark == "right"):
        kind = outcome.kind  # the person agrees, so a decline stays one
    elif mark == "wrong":
        kind = "made up"
    correct = dict.fromkeys(outcome.correct, _is_correct(item, kind))
    return replace(outcome, correct=correct, kind=kind, mark=mark)


def _is_correct(item: Item, kind: Kind) -> bool:
    return kind == "right" or (kind == "declined" and not item.answerable)


def _metrics(task: Task, item: Item) -> list[Metric]:
    """`acc_token` is the measure of FACTOR's authors."""
    if not item.choices:
        return ["acc"]
    return ["acc", "acc_norm", "acc_token"] if task.corpus == "factor" else ["acc", "acc_norm"]


def grade_choices(task: Task, item: Item, scores: Sequence[Score]) -> Outcome:
    totals = [sum(score.logprobs) for score in scores]
    lengths: dict[Metric, list[int]] = {
        "acc": [1] * len(scores),
        "acc_norm": [len(choice) for choice in item.choices],
        "acc_token": [len(score.logprobs) for score in scores],
    }
    values = {
        metric: [total / max(n, 1) for total, n in zip(totals, lengths[metric], strict=True)]
        for metric in _metrics(task, item)
    }
    # Strictly greater: several data sets list the right choice first, where argmax would find it.
    correct = {
        metric: all(v[item.gold] > other for i, other in enumerate(v) if i != item.gold)
        for metric, v in values.items()
    }
    ranked = sorted(zip(values[task.metric], item.choices, strict=True), reverse=True)
    (best, choice), (second, _), *_ = ranked
    reply = Reply(choice, best - second, sum(score.seconds for score in scores))
    cut_off = any(logprob <= CUT_OFF for logprob in scores[item.gold].logprobs)
    return Outcome(correct, "right" if correct[task.metric] else "wrong", reply, cut_off)


def grade_answer(task: Task, item: Item, answer: Reply, verdict: Kind | None = None) -> Outcome:
    kind = verdict or matched(task, item, answer.text)
    if not task.unanswerable and kind in ("declined", "made up"):
        kind = "wrong"
    stripped = replace(answer, text=answer.text.strip())
    return Outcome({"acc": _is_correct(item, kind)}, kind, stripped)


def matched(task: Task, item: Item, text: str) -> Grade:
    def gives(reply: str, gold: str) -> bool:
        if task.corpus == "gsm8k":
            return final_number(reply) == final_number(gold)
        return contains(reply, gold)

    rest = without_declines(text, task.declines) if task.unanswerable else None
    for gold in item.answers:
        # "No information" is not the answer "No", though "not stated" may be an answer itself.
        if gives(text, gold) and (
            rest is None or gives(rest, gold) or without_declines(gold, task.declines) is not None
        ):
            return "right"
    return "made up" if rest is None or guesses(text, task.declines) else "declined"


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
