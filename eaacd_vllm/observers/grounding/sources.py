"""The texts of a request that may support a sentence. Nothing else does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ahocorasick_rs import AhoCorasick, Implementation, MatchKind

from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Span
from eaacd_vllm.observers.grounding.tags import find_tags, names_in
from eaacd_vllm.options import Options

MAX_SOURCES = 4096
MAX_CHARACTERS = 2_000_000  # of all a request's sources together

Message = Mapping[str, Any]  # as Chat Completions has it
_TOOL_ROLES = ("function", "ipython")  # other names for `tool`


class Source(NamedTuple):
    text: str
    name: dict[str, Any]  # the keys by which a citation names it
    offset: int = 0  # where the text starts in the message that it is part of


def gather(
    messages: Sequence[Message], options: Options, documents: Sequence[Mapping[str, str]] = ()
) -> list[Source]:
    """The marked passages, the documents, then the rest of the messages in `grounding_roles`."""
    roles = options.grounding_roles.split(",")
    texts = [(role_of(message), text_of(message)) for message in messages]
    listed = [options.passage] if isinstance(options.passage, str) else options.passage or []
    marked = [_passage(text, index, {}) for index, text in enumerate(listed)]

    taken: list[list[Span]] = [[] for _ in texts]  # the parts of each message that are passages
    count = len(marked)
    for (role, text), spans in zip(texts, taken, strict=True) if options.passage_tag else ():
        for outer, inner, attributes in find_tags(text, str(options.passage_tag)).pairs:
            spans.append(outer)
            if passage := text[slice(*inner)]:
                if role != "assistant" or role in roles:  # a bot cannot vouch for itself
                    marked.append(_passage(passage, count, names_in(attributes)))
                count += 1
    for index, document in enumerate(documents, count):
        names = {"id": document.get("doc_id"), **document}
        marked.append(_passage(document_text(document), index, names))
    _check_limits(marked := [source for source in marked if source.text.strip()])

    if marked and not options.passage_tag:
        taken = _occurrences({each.text for each in marked}, (text for _, text in texts))
    rest = [
        Source(text[start:end], {"message": index, "role": role}, start)
        for index, ((role, text), spans) in enumerate(zip(texts, taken, strict=True))
        for start, end in (_between(spans, len(text)) if role in roles else ())
        if any(map(str.isalnum, text[start:end]))
    ]
    _check_limits(sources := marked + rest)
    return sources


def question_of(messages: Sequence[Message]) -> str:
    """What the user last said, which gives a bare "Yes" its meaning."""
    return next((text_of(each) for each in reversed(messages) if role_of(each) == "user"), "")


def role_of(message: Message) -> str:
    role = str(message.get("role"))
    return "tool" if role in _TOOL_ROLES else role


def text_of(message: Message) -> str:
    """The text parts of a message, a line apart."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return _well_formed(content)
    parts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return _well_formed("\n".join(part for part in parts if isinstance(part, str)))


def document_text(document: Mapping[str, str]) -> str:
    return next(filter(None, map(document.get, ("text", "content", "contents"))), "")


def _well_formed(text: str) -> str:
    """JSON can carry half of a character, which nothing can encode. Offsets stay as they were."""
    return text.encode(errors="replace").decode()


def _passage(text: str, index: int, names: Mapping[str, Any]) -> Source:
    optional = {key: names[key] for key in ("title", "url") if names.get(key) is not None}
    return Source(_well_formed(text), {"passage": index, "id": names.get("id")} | optional)


def _occurrences(passages: Iterable[str], texts: Iterable[str]) -> list[list[Span]]:
    search = AhoCorasick(
        passages, MatchKind.LeftmostLongest, implementation=Implementation.NoncontiguousNFA
    )
    return [[found[1:] for found in search.find_matches_as_indexes(text)] for text in texts]


def _between(spans: Sequence[Span], length: int) -> Iterator[Span]:
    edges = [0, *(edge for span in spans for edge in span), length]
    return zip(edges[::2], edges[1::2], strict=True)


def _check_limits(sources: Sequence[Source]) -> None:
    if len(sources) > MAX_SOURCES:
        raise UserError(f"grounding takes up to {MAX_SOURCES:,} sources, not {len(sources):,}.")
    if (length := sum(len(source.text) for source in sources)) > MAX_CHARACTERS:
        raise UserError(
            f"grounding takes sources of up to {MAX_CHARACTERS:,} characters in all, "
            f"not {length:,}."
        )
