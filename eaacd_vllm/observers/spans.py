"""Fields that describe parts of an answer, and their places in the text that a client gets."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]


class Spans(list[dict[str, Any]]):
    """A field with an entry for each of some parts of the content, in order. A stream sends each
    entry once, and every route moves `start` and `end` to fit the text that its client gets."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []

    def add(self, start: int, text: str, **values: Any) -> None:
        self.append({"index": len(self), "start": start, "end": start + len(text)} | values)
        self.texts.append(text)

    def blank(self, **values: Any) -> None:
        """Leaves every entry with no length, and with these values."""
        self[:] = [entry | {"start": 0, "end": 0} | values for entry in self]
        self.texts = [""] * len(self)


def plain_fields(fields: Mapping[str, Any]) -> Json:
    """Those that need no placing, and so may be repeated."""
    return {name: value for name, value in fields.items() if not isinstance(value, Spans)}


class Placer:
    """For one choice. A route may put an echo before the content, or strip its ends."""

    def __init__(self, echo: int = 0) -> None:
        self._echo, self._text = echo, ""
        self._progress: dict[str, tuple[int, int]] = {}  # by field: entries sent, the last's end

    def due(self, fields: Mapping[str, Any], more_text: str | None, is_last: bool) -> Json:
        """By field: the entries whose text has gone out, now that `more_text` has."""
        self._text += more_text or ""
        due = {}
        for name, spans in fields.items():
            if isinstance(spans, Spans):
                entries = self._placed(name, spans, is_last)
                if entries or (is_last and not spans):
                    due[name] = entries
        return due

    def _placed(self, name: str, spans: Spans, is_last: bool) -> list[Json]:
        sent, reached = self._progress.get(name, (0, self._echo))
        placed = []
        for entry, text in zip(spans[sent:], spans.texts[sent:], strict=True):
            if not is_last and self._echo + entry["end"] > len(self._text):
                break
            start = self._echo + entry["start"]
            if not (text and self._text.startswith(text, start)):
                start = max(reached, self._text.find(text, reached))
            reached = min(start + len(text), max(start, len(self._text)))
            placed.append(entry | {"start": start, "end": reached})
        self._progress[name] = sent + len(placed), reached
        return placed


def placed_fields(fields: Mapping[str, Any], text: str | None, echo: int = 0) -> Json:
    """Of a whole reply."""
    return plain_fields(fields) | Placer(echo).due(fields, text, is_last=True)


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
