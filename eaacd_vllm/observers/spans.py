"""Fields that describe parts of an answer, and their places in the text that a client gets."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

Json = dict[str, Any]


class Spans(list[dict[str, Any]]):
    """A field with an entry for each of some parts of the content, in order. A stream sends each
    entry once, and every route moves `start` and `end` to fit the text that its client gets."""

    def add(self, start: int, text: str, **values: Any) -> None:
        self.append({"index": len(self), "start": start, "end": start + len(text)} | values)

    def blank(self, **values: Any) -> None:
        """Leaves every entry with no length, and with these values."""
        self[:] = [entry | {"start": 0, "end": 0} | values for entry in self]


def plain_fields(fields: Mapping[str, Any]) -> Json:
    """Those that need no placing, and so may be repeated."""
    return {name: value for name, value in fields.items() if not isinstance(value, Spans)}


class Placer:
    """For one choice. A route may put an echo of this length before the content."""

    def __init__(self, echo: int = 0) -> None:
        self._echo, self._length = echo, 0
        self._sent: dict[str, int] = {}  # entries, by field

    def due(self, fields: Mapping[str, Any], more_text: str | None, is_last: bool) -> Json:
        """By field: the entries whose text has gone out, now that `more_text` has."""
        self._length += len(more_text or "")
        due = {}
        for name, spans in fields.items():
            if isinstance(spans, Spans):
                sent = self._sent.get(name, 0)
                moved = (self._moved(spans[place]) for place in range(sent, len(spans)))
                entries = [*takewhile(lambda e: is_last or e["end"] <= self._length, moved)]
                self._sent[name] = sent + len(entries)
                if entries or (is_last and not spans):
                    due[name] = entries
        return due

    def _moved(self, entry: Json) -> Json:
        return entry | {"start": self._echo + entry["start"], "end": self._echo + entry["end"]}


def placed_fields(fields: Mapping[str, Any], echo: int = 0) -> Json:
    """Of a whole reply."""
    return plain_fields(fields) | Placer(echo).due(fields, None, is_last=True)


def url_citations(fields: Mapping[str, Any]) -> list[Json]:
    """Each cited URL of each sentence, with the keys of OpenAI's annotations."""
    return [
        {"url": url, "title": title, "start_index": each["start"], "end_index": each["end"]}
        for each in fields.get("sentences", ())
        for url, title in {
            cited["url"]: cited.get("title", cited["url"])
            for cited in each["citations"]
            if "url" in cited
        }.items()
    ]
