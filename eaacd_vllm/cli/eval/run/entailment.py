"""The default grader of a user's own questions: does the reply entail an accepted answer?

It asks the checker's entailment model for its own verdict. The checker's head is of no use here,
since it was fitted to another question. Scores are log-odds.
"""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, cast

from eaacd_vllm.cli.common.journal import Journal, key_of
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.eval.run import declines
from eaacd_vllm.cli.eval.run.grading import Kind, contains, matched
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, Claim
from eaacd_vllm.observers.grounding.checker.claims import plain

if TYPE_CHECKING:
    from eaacd_vllm.observers.grounding.checker.model import EntailmentModel

_RULES = 1  # part of each journal key: raise it when a change here would change a grade
_SURELY, _SURELY_NOT = 3, -4
_DECLINES = (
    "I do not have that information.",
    "The text does not mention it.",
    "I cannot answer the question.",
)
_QUESTION_END = 300  # characters of a question that the model reads
_LONGEST_REPLY = 300  # tokens; the model may not see the end of a longer one
_LONGEST_ANSWER = 8  # words; a right reply may well omit a detail of a longer one


class Entailment:
    def __init__(self, task: Task) -> None:
        self._task, self._file, self._lock = task, CheckerFile.load(None), threading.Lock()
        self.model = self._file.model

    def verdict(self, item: Item, reply: str, journal: Journal) -> Kind:
        if not reply.strip():
            return "made up"
        is_matched = matched(self._task, item, reply) == "right"
        if is_matched and any(
            contains(answer, reply) and contains(reply, answer) for answer in item.answers
        ):
            return "right"  # it is an accepted answer, and nothing else

        def ask() -> Kind:
            with self._lock:
                return self._grade(item, plain(reply), is_matched)

        settings = _RULES, self.model, self._task.unanswerable, self._task.declines
        key = key_of("entailment", settings, item.question, item.answers, reply)
        return cast(Kind, journal.verdict(key, ask))

    @cached_property
    def _reader(self) -> "EntailmentModel":
        try:
            return Checker(self._file).model
        except UserError as error:
            raise UserError(f"{error} --grader match and --judge do without it.") from None

    def _grade(self, item: Item, reply: str, is_matched: bool) -> Kind:
        scores = [self._against(item.question, reply, answer) for answer in item.answers]
        entails, contradicts = max(scores, default=(-float("inf"), float("inf")))
        if is_matched:
            if entails > _SURELY_NOT and contradicts < 0:
                return "right"
            return "made up" if contradicts > _SURELY else "ungraded"
        if entails > 0:  # "I have no information" can seem to entail "No"
            is_plain = declines.without_declines(reply, self._task.declines) is None
            return "right" if is_plain else "ungraded"
        declining = self._declining(reply)
        if declining == "declined" or not item.answers:
            return declining
        is_long = any(len(answer.split()) > _LONGEST_ANSWER for answer in item.answers)
        is_long |= self._reader.count(reply) > _LONGEST_REPLY
        if entails > _SURELY_NOT or (is_long and contradicts < _SURELY):
            return "ungraded"
        return declining if self._task.unanswerable else "made up"

    def _against(self, question: str, reply: str, answer: str) -> tuple[float, float]:
        """Whether the reply entails the answer, and whether it contradicts it. Both follow the
        question, or "No" and "30 days" would say nothing."""
        question = plain(question)[-_QUESTION_END:]
        parts = self._reader.fitting(Claim(f"{plain(answer).removesuffix('.')}.", question))
        outputs = self._reader.read([(f"{question} {reply}", part) for part in parts])
        return min(x.entailment for x in outputs), max(x.contradiction for x in outputs)

    def _declining(self, reply: str) -> Kind:
        """The grade of a reply that gives no accepted answer."""
        phrases = self._task.declines
        clauses = [each for each in declines.clauses(reply) if any(map(str.isalnum, each))]
        rest = [each for each in clauses if declines.without_declines(each, phrases) is None]
        if len(rest) == len(clauses):  # one that declines in other words soon says "not"
            denials = [clause for clause in clauses[:3] if declines.is_negative(clause)]
            pairs = [(clause, Claim(text)) for clause in denials for text in _DECLINES]
            scores = [output.entailment for output in self._reader.read(pairs)]
            if (best := max(scores, default=0)) <= _SURELY:
                return "ungraded" if best > 0 else "made up"
            rest.remove(denials[scores.index(best) // len(_DECLINES)])
        if declines.guesses(reply, phrases):
            return "made up"
        return "declined" if all(map(declines.is_courtesy, rest)) else "ungraded"
