"""The labelled sentences that one source gives the fit."""

from collections.abc import Iterator
from typing import NamedTuple

from eaacd_vllm.cli.common.client import ServerError
from eaacd_vllm.cli.tune.grounding import constructed
from eaacd_vllm.cli.tune.grounding.ragtruth import QA, SUMMARY, Source
from eaacd_vllm.cli.tune.grounding.reading import Reading, ReadSentence, chat

CONSTRUCTED = "constructed"


class Example(NamedTuple):
    sentence: ReadSentence
    source: int
    origin: str  # RAGTruth's task, or CONSTRUCTED
    answer: int  # among the source's
    unsupported: bool
    contradicts: bool = False  # every mark on it says that it conflicts with the passage

    @property
    def by_people(self) -> bool:
        return self.origin in (QA, SUMMARY)


def of_source(reading: Reading, source: Source, number: int) -> list[Example] | None:
    """None if the source is too long for the server."""
    try:
        found = list(_marked(reading, source, number))
        own = constructed.sentences(reading, source) if source.task == QA else ()
        return found + [Example(each, number, CONSTRUCTED, 0, label) for each, label in own]
    except ServerError as error:
        if error.is_too_long:
            return None
        raise


def _marked(reading: Reading, source: Source, number: int) -> Iterator[Example]:
    """A sentence is unsupported if it overlaps a span that people marked."""
    for answer, response in enumerate(source.responses):
        for each in reading.sentences(chat(source.passages, source.question), response.response):
            marks = [m for m in response.labels if m.start < each.end and each.start < m.end]
            conflicts = bool(marks) and all("Conflict" in mark.label_type for mark in marks)
            yield Example(each, number, source.task, answer, bool(marks), conflicts)
