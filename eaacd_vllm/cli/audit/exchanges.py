"""Finds a request and its response in a row of a log, wherever an export has nested them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.tables import wire
from eaacd_vllm.cli.tables.template import column_name

_DEEPEST = 8
_RESPONSE = re.compile(r"(^|_)(responses?|outputs?|completion|choices|result|reply|answer)(_|$)")
_NOT_SAID = re.compile(r"(^|_)(expected|reference|ideal|rejected|ground_truth|examples)(_|$)")
_SYSTEM = re.compile(r"system|instructions|system_prompt|(.*_)?system_instructions?")
_TEXT = ("content", "text", "output_text", "answer", "output", "response", "reply", "completion")
_PLACES = (*_TEXT, "outputs", "response_body")
_SPAN_ID = ("span_id", "context_span_id", "run_id", "id")
_PARENT_ID = ("parent_span_id", "parent_run_id", "parent_observation_id", "parent_id")


class Field(NamedTuple):
    path: str  # its name after those of the objects around it, as in request_body_messages
    name: str
    value: Any
    parent: Json


class Span(NamedTuple):
    """A row's place in a trace. An id that the row lacks is empty."""

    trace: str
    id: str
    parent: str


@dataclass(slots=True)
class Exchange:
    chat: list[Json]  # of the request; empty if the row holds none
    request: Json  # the object that holds the chat
    response: list[Json] | None  # its turns, if it is in a wire format
    other: Any  # or else its plain text, or else the object in its place
    path: str  # of the chat's field
    has_place: bool  # the row has a field for a response, even if it is empty
    response_id: str
    span: Span


def fields_in(row: Json, path: str = "", depth: int = _DEEPEST) -> Iterator[Field]:
    """Each field of the row, and of the objects in it, outermost first."""
    names = ((column_name(str(key)), value) for key, value in row.items())
    own = [Field(f"{path}{name}", name, wire.decoded(value), row) for name, value in names]
    own = [each for each in own if not _NOT_SAID.search(each.name)]
    yield from own
    for each in own if depth else ():
        if isinstance(each.value, dict):
            yield from fields_in(each.value, f"{each.path}_", depth - 1)


def exchange_in(row: Json) -> Exchange:
    fields = list(fields_in(row))
    answering = [each for each in fields if _RESPONSE.search(each.path)]
    asking = [each for each in fields if not _RESPONSE.search(each.path)]
    # An export may hold the request twice, and one copy may lack the system prompt.
    chats = [(_chat(each, asking), each) for each in asking if _is_request(each)]
    chat, found = max(chats, key=lambda pair: len(pair[0]), default=([], None))
    responses = (_response(each) for each in answering)
    others = [each.value for each in answering if each.name in _PLACES]
    return Exchange(
        chat,
        found.parent if found else {},
        next((x for x in responses if x is not None), None),
        next((x for x in others if isinstance(x, str)), next(filter(None, others), None)),
        found.path if found else "",
        bool(row.get("error") or others),
        next((str(each.value) for each in answering if each.name == "id"), ""),
        _span({each.path: each.value for each in fields}),
    )


def rows_within(row: Json, depth: int = _DEEPEST) -> Iterator[Json]:
    """The objects with a chat in the row's lists, such as a trace's spans or an export's `data`,
    and the spans that link those."""
    for each in fields_in(row) if depth else ():
        for inner in each.value if wire.is_objects(each.value) else ():
            if (exchange := exchange_in(inner)).chat or exchange.span.parent:
                yield inner
            if not exchange.chat:
                yield from rows_within(inner, depth - 1)


def _span(values: Json) -> Span:
    def first(*paths: str) -> str:
        return next((str(values[path]) for path in paths if values.get(path)), "")

    # Outside a trace, a parent is only the turn before.
    trace = first("trace_id", "context_trace_id")
    return Span(trace, first(*_SPAN_ID), first(*_PARENT_ID) if trace else "")


def _is_request(field: Field) -> bool:
    if field.name == "input" and isinstance(field.value, str):  # as Responses allows
        return bool(field.parent.keys() & {"model", "instructions"})
    return wire.is_chat(field.value)


def _chat(field: Field, others: list[Field]) -> list[Json]:
    """With the system prompt that three of the formats keep beside the messages."""
    is_text = isinstance(field.value, str)
    chat = wire.turns([{"role": "user", "content": field.value}] if is_text else field.value)
    for each in others:
        if each.parent is field.parent and _SYSTEM.fullmatch(each.name):
            system = {"role": "system", "content": wire.text_in(each.value)}
            chat = [system, *chat] if system["content"] and system not in chat else chat
    return chat


def _response(field: Field) -> list[Json] | None:
    is_empty = field.name in ("output", "choices") and field.value == []
    return [] if is_empty else wire.response_turns(field.value)
