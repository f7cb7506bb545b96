"""Judges one answer as it is written, and reports, withholds or declines."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from eaacd_vllm.observers.base import Asked, Ending, Reader
from eaacd_vllm.observers.grounding.checker import Verdict
from eaacd_vllm.observers.grounding.checker.claims import claim_of
from eaacd_vllm.observers.grounding.entries import entry_of
from eaacd_vllm.observers.grounding.probe import SecondOpinion
from eaacd_vllm.observers.grounding.sections import OPENS, Found, Sections
from eaacd_vllm.observers.grounding.verdicts import Verdicts
from eaacd_vllm.observers.spans import Spans

MOST_AT_ONCE = 8  # of an answer's sentences at the checker
_PROMPT_TAIL = 16  # tokens that can spell <think> and the line breaks after it


class Judging(Reader):
    def __init__(
        self, asked: Asked, verdicts: Verdicts, threshold: float, probe: SecondOpinion | None
    ) -> None:
        self._asked, self._verdicts = asked, verdicts
        self._threshold, self._probe = threshold, probe
        mode = asked.options.grounding if asked.is_traffic else "report"
        self.edits, self.holds = mode != "report", mode == "decline"
        self._sections = Sections(_opens_in_reasoning(asked))
        self.dropped = self._sections.dropped
        self._at_checker: deque[tuple[Found, Future[Verdict] | None]] = deque()
        self._unplaced: deque[tuple[Found, dict[str, Any], bool]] = deque()
        self._sentences = Spans()
        self._counts: Counter[str] = Counter()
        self._length = 0
        self._keeps_a_claim = self._has_ended = False

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        if self._probe and numbers is not None:
            self._probe.add(numbers)

    def add_text(self, tokens: range, text: str) -> None:
        if self._probe:
            self._probe.add_text(tokens, text)
        self._length += len(text)
        self._sections.feed(text)

    def add_break(self) -> None:
        self._sections.end_section()

    def end_text(self) -> None:
        self._has_ended = True
        self._sections.end_section()

    def advance(self) -> Future | None:
        awaited, unsent, sent = None, self._sections.found, self._at_checker
        while (unsent or sent) and not self.declines:
            while unsent and len(sent) < MOST_AT_ONCE:
                sent.append(self._send(unsent.popleft()))
            found, future = sent[0]
            if future and not future.done():
                awaited = future
                break
            if self._probe and not (self._has_ended or self._probe.has_read(*found.span())):
                break
            sent.popleft()
            self._decide(found, self._verdicts.result(future) if future else None)
        self._sections.settle()
        self._place()
        return awaited

    def settled(self) -> int:
        """A greeting waits for the first claim, since it must not precede a decline."""
        return self._sections.settled if self._keeps_a_claim else 0

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"sentences": self._sentences}
        if self._probe and (adapter := self._asked.adapter):
            fields["grounding_warning"] = (
                f"The probe was fitted on the base model, not with {adapter}. "
                "The flags that it adds may not hold for this answer."
            )
        return fields

    def finish(self, ending: Ending) -> str | None:
        options, has_dropped = self._asked.options, bool(self.dropped)
        is_empty = has_dropped and not (self._keeps_a_claim or ending.calls_tools)
        declines = self.declines or is_empty or self._sections.is_broken
        self._counts["unsupported_answers"] += declines
        self._counts["grounding_outside_fit"] += "grounding_warning" in self.fields()
        self._verdicts.count(self._counts)
        if has_dropped and options.withheld_text:
            has_text = self._length > sum(end - start for start, end in self.dropped)
            self.closing = "\n\n" * has_text + options.withheld_text
        return options.decline_text if declines else None

    def withdraw(self) -> None:
        self._sentences.blank(citations=[])

    def _send(self, found: Found) -> tuple[Found, Future[Verdict] | None]:
        section, sentence, previous = found
        if sentence.kind == "code":
            return found, None
        claim = claim_of(section.redactor.text, sentence, previous, self._verdicts.question)
        return found, self._verdicts.of(claim)

    def _decide(self, found: Found, verdict: Verdict | None) -> None:
        redactor, sentence = found.section.redactor, found.sentence
        if verdict and self._probe:
            text = redactor.text[sentence.start : sentence.end]
            second = self._probe.unsupported(*found.span(), text)
            verdict = replace(verdict, unsupported=max(verdict.unsupported, second))
        entry = entry_of(verdict, self._verdicts.sources, self._threshold)
        self._counts.update(
            judged_sentences=verdict is not None,
            flagged_sentences=entry["flagged"],
            contradicted_sentences=entry["reason"] == "contradicted",
            cited_sentences=bool(entry["citations"]),
        )
        self.declines = self.holds and entry["flagged"]
        if self.edits and not self.holds:
            redactor.decide(keep=not entry["flagged"])
            self._unplaced.append((found, entry, verdict is None or verdict.makes_claim))
        else:
            self._add_entry(*found.span(), entry)

    def _place(self) -> None:
        """A sentence's place in what is left is known once the text up to its end has settled."""
        while self._unplaced and self._unplaced[0][0].span()[1] <= self._sections.settled:
            found, entry, is_claim = self._unplaced.popleft()
            start, end = found.span_left()
            self._keeps_a_claim |= is_claim and start < end
            self._counts["withheld_sentences"] += start == end
            self._add_entry(start, end, entry if start < end else entry | {"citations": []})

    def _add_entry(self, start: int, end: int, entry: dict[str, Any]) -> None:
        self._sentences.append({"index": len(self._sentences), "start": start, "end": end} | entry)


def _opens_in_reasoning(asked: Asked) -> bool:
    """Some chat templates write the opening tag themselves."""
    if asked.parses_reasoning or not asked.prompt:
        return False
    return asked.text_of(asked.prompt[-_PROMPT_TAIL:]).rstrip().endswith(OPENS)
