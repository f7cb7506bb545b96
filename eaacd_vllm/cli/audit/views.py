"""A reply as a person sees it, in the terminal, the sheet or a page."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from eaacd_vllm.cli.audit.judging import Judged, Request
from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.redaction import Redactor

Outcome = Literal["deliver", "shorten", "decline"]


class Given(NamedTuple):
    """What the bot had before it replied."""

    sources: list[tuple[str, str]]  # each one's name and text
    chat: list[tuple[str, str]]  # the role and text of each other turn before the question
    question: str


def given(request: Request) -> Given:
    try:
        sources = request.sources()
    except UserError:  # it was not judged, and the person gets all of it as it is
        sources = []
    named = [("document", text) for text in request.logged.documents if not sources]
    for text, name, _ in sources:
        own = name.get("title") or name.get("id")
        kind = f"{name['role']} message" if "role" in name else "passage"
        named.append((f"{kind} {own}" if own else kind, text.strip()))

    def without_passages(text: str) -> str:
        for number, source in enumerate(sources, 1):
            if "passage" in source.name and source.text.strip() != text.strip():
                text = text.replace(source.text, f"[source {number}]")
        return text

    shown = {source.name.get("role") for source in sources} - {"user"}
    turns = [x for x in request.logged.earlier if x["role"] not in shown and x["content"].strip()]
    chat = [(each["role"], without_passages(each["content"])) for each in turns]
    asked = [at for at, (role, _) in enumerate(chat) if role == "user"]
    question = chat.pop(asked[-1])[1] if asked else ""
    return Given(named, chat, question)


def parts(judged: Judged, threshold: float) -> Iterator[tuple[str, Json | None]]:
    """The whole reply in order: each sentence with its entry, and what stands between them.

    A sentence that cites has a `note`, which counts from 1 in each reply.
    """
    reply, reached, notes = judged.logged.reply, 0, 0
    for entry in judged.sentences:
        flagged = entry["unsupported"] is not None and entry["unsupported"] >= threshold
        quotes = [each["text"] for each in entry["conflicts" if flagged else "citations"]]
        notes += bool(quotes)
        yield reply[reached : entry["start"]], None
        yield (
            reply[entry["start"] : entry["end"]],
            entry | {"flagged": flagged, "quotes": quotes, "note": notes if quotes else None},
        )
        reached = entry["end"]
    yield reply[reached:], None


def withheld(judged: Judged, threshold: float) -> tuple[Outcome, list[tuple[int, int]]]:
    """What `withhold` would have done, and the spans that it would have dropped."""
    entries = [entry for _, entry in parts(judged, threshold) if entry]
    if not (flagged := {entry["start"] for entry in entries if entry["flagged"]}):
        return "deliver", []
    redactor = Redactor()
    for sentence in redactor.feed(judged.logged.reply) + redactor.finish():
        redactor.decide(keep=sentence.start not in flagged)
    has_claim = any(not entry["flagged"] and entry.get("claim", True) for entry in entries)
    if redactor.is_broken or not has_claim:
        return "decline", [(0, len(judged.logged.reply))]
    return "shorten", redactor.dropped
