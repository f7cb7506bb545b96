"""Writes the fields of an `ObservedOutput` into the replies of vLLM's routes."""

import copy
import json
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import count
from typing import Any

from openai.types.chat.chat_completion_message import Annotation
from openai.types.responses import ResponseErrorEvent
from openai.types.responses.response_output_text import AnnotationURLCitation
from pydantic import ConfigDict, ValidationError
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.openai.chat_completion.message_assembly import get_echo_content
from vllm.entrypoints.openai.responses.protocol import IncompleteDetails, ResponsesResponse
from vllm.exceptions import GenerationError
from vllm.outputs import RequestOutput

from eaacd_vllm.api.replies.answer import DECLINED, ObservedOutput
from eaacd_vllm.observers.spans import Placer, placed_fields, plain_fields, url_citations
from eaacd_vllm.upstream.parsers import Replay
from eaacd_vllm.upstream.patching import patch

Json = dict[str, Any]
Latest = dict[int, ObservedOutput]  # by choice


def patch_replies() -> None:
    patch(write_completion)
    patch(write_completion_stream)
    patch(write_chat)
    patch(write_chat_batch)
    patch(write_chat_stream)
    patch(write_message)
    patch(write_message_stream)
    patch(keep_last_turn)
    patch(write_response)
    patch(write_response_stream)


def _observed(outputs: Iterable[Any], first: int = 0) -> Latest:
    return {first + o.index: o for o in outputs if isinstance(o, ObservedOutput)}


def _set(target: Any, fields: Json) -> None:
    for name, value in fields.items():
        setattr(target, name, value)


def _count_hidden(usage: Any, outputs: Iterable[Any]) -> None:
    """vLLM counts the tokens that it is given, and a bill is for those that were generated."""
    hidden = sum(getattr(output, "hidden_tokens", 0) for output in outputs)
    counts = usage if isinstance(usage, dict) else vars(usage) if usage else {}
    for key in counts.keys() & {"completion_tokens", "total_tokens"}:
        counts[key] += hidden


def _edited(event: str, edit: Callable[[Json], Any]) -> str:
    """A server-sent event that vLLM has already serialised."""
    head, _, data = event.partition("data: ")
    if not data.startswith("{"):
        return event
    edit(body := json.loads(data))
    return f"{head}data: {json.dumps(body, ensure_ascii=False, separators=(',', ':'))}\n\n"


def write_completion(
    respond: Any, self: Any, results: list[RequestOutput], *args: Any, **kwargs: Any
) -> Any:
    response = respond(self, results, *args, **kwargs)
    outputs = [output for result in results for output in result.outputs]
    for choice, output in zip(response.choices, outputs, strict=True):
        echo = max(0, len(choice.text) - len(output.text))
        _set(choice, placed_fields(getattr(output, "fields", {}), echo))
    _count_hidden(response.usage, outputs)
    return response


async def write_completion_stream(
    stream: Any, self: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[str]:
    latest: Latest = {}
    placers: dict[int, Placer] = {}

    async def watched() -> AsyncIterator[Any]:
        async for prompt, result in results:
            latest.update(_observed(result.outputs, prompt * (request.n or 1)))
            yield prompt, result

    def edit(chunk: Json) -> None:
        own = [latest.get(choice["index"]) for choice in chunk.get("choices", ())]
        _count_hidden(chunk.get("usage"), own or latest.values())
        for choice in chunk.get("choices", ()):
            if (output := latest.get(index := choice["index"])) is not None:
                echo = max(0, len(choice["text"]) - len(output.text))  # in the first chunk
                placer = placers.setdefault(index, Placer(echo))
                choice.update(plain_fields(output.fields))
                choice.update(placer.due(output.fields, choice["text"], output.finished()))

    async for event in stream(self, request, inputs, watched(), *args, **kwargs):
        yield _edited(event, edit) if latest else event


class _Watched:
    """The outputs that a chat route has taken, and stand-ins for its parsers."""

    def __init__(self, is_streamed: bool) -> None:
        self.latest: Latest = {}
        # A stream parses an output, if at all, before it takes the next.
        self._unparsed: deque[Any] = deque(maxlen=1 if is_streamed else None)

    async def results(self, results: Any, first: int = 0) -> AsyncIterator[Any]:
        async for result in results:
            self.latest.update(observed := _observed(result.outputs, first))
            self._unparsed += observed.values()
            yield result

    def replaying(self, make_parser: Any) -> Callable[..., Replay]:
        def take() -> Any:
            return self._unparsed.popleft() if self._unparsed else None

        return lambda *args, **kwargs: Replay(make_parser(*args, **kwargs), take)

    def route(self, route: Any) -> Any:
        if route.parser_cls is not None:
            route = copy.copy(route)
            route._make_parser = self.replaying(route._make_parser)
        return route


def _echo_length(serving: Any, request: Any, conversation: Any) -> int:
    """Of the text that `echo` repeats before the content."""
    role = serving.get_chat_request_role(request)
    return len(get_echo_content(conversation, role)) if request.echo else 0


def _annotations(due: Json) -> list[Json]:
    return [{"type": "url_citation", "url_citation": cited} for cited in url_citations(due)]


def _completed_chat(response: Any, latest: Latest, echo: int = 0) -> Any:
    for choice in getattr(response, "choices", ()):  # an error has none
        if (output := latest.get(choice.index)) is not None:
            _set(choice, plain_fields(output.fields))
            _set(choice.message, due := Placer(echo).due(output.fields, None, is_last=True))
            if annotations := _annotations(due):
                choice.message.annotations = [Annotation(**each) for each in annotations]
    _count_hidden(getattr(response, "usage", None), latest.values())
    return response


async def write_chat(
    respond: Any, self: Any, request: Any, results: Any, request_id: str, model: str,
    conversation: Any, *args: Any, parser: Any = None, **kwargs: Any,
) -> Any:  # fmt: skip
    watched = _Watched(is_streamed=False)
    kwargs["parser"] = parser and watched.replaying(lambda: parser)()
    arguments = request, watched.results(results), request_id, model, conversation, *args
    reply = await respond(watched.route(self), *arguments, **kwargs)
    return _completed_chat(reply, watched.latest, _echo_length(self, request, conversation))


async def write_chat_batch(
    respond: Any, self: Any, request: Any, each: Any, *args: Any, **kwargs: Any
) -> Any:
    """The route takes a prompt's outputs, and parses them, before it takes the next one's."""
    watched, (*rest, parser_class) = _Watched(is_streamed=False), args
    each = [watched.results(results, prompt) for prompt, results in enumerate(each)]
    parser_class = parser_class and watched.replaying(parser_class)
    reply = await respond(self, request, each, *rest, parser_class, **kwargs)
    return _completed_chat(reply, watched.latest)


async def write_chat_stream(
    stream: Any, self: Any, request: Any, results: Any, request_id: str, model: str,
    conversation: Any, *args: Any, **kwargs: Any,
) -> AsyncIterator[Any]:  # fmt: skip
    """The `openai` client's stream helper keeps the fields of a choice's first chunk for good, and
    sums those of its deltas. So the first has them only if final, and only the last delta does.
    It merges the entries of a list by their `index`, so annotations get one too."""
    watched = _Watched(is_streamed=True)
    latest = watched.latest
    begun: set[int] = set()
    echo = _echo_length(self, request, conversation)
    placers: dict[int, Placer] = defaultdict(lambda: Placer(echo))
    annotated: dict[int, Iterator[int]] = defaultdict(count)
    arguments = request, watched.results(results), request_id, model, conversation, *args
    async for chunk in stream(watched.route(self), *arguments, **kwargs):
        if latest and getattr(chunk, "usage", None):
            own = [latest.get(each.index) for each in chunk.choices if each.finish_reason]
            _count_hidden(chunk.usage, own if chunk.choices else latest.values())
        for choice in getattr(chunk, "choices", ()):
            index, delta, is_last = choice.index, choice.delta, bool(choice.finish_reason)
            if (output := latest.get(index)) is not None:
                _set(choice, plain_fields(output.fields))
                if is_last:
                    _set(delta, plain_fields(output.fields))
                elif index not in begun and not output.is_final:
                    _set(choice, dict.fromkeys(plain_fields(output.fields)))
            due = placers[index].due(output.fields if output else {}, delta.content, is_last)
            _set(delta, due)
            if annotations := _annotations(due):
                delta.annotations = [{"index": next(annotated[index])} | a for a in annotations]
            begun.add(index)
        yield chunk


class _ObservedMessage(AnthropicMessagesResponse):
    model_config = ConfigDict(extra="allow")

    stop_reason: Any = None


def _fields_of(part: Any) -> Json:
    """The Messages route converts a chat completion, whose parts have their fields by now."""
    extra = getattr(part, "model_extra", None) or {}
    return {k: value for k, value in extra.items() if value is not None and k != "annotations"}


def _refusal(choice: Any) -> Json:
    return {"stop_reason": "refusal"} if choice.finish_reason == DECLINED else {}


def write_message(convert: Any, self: Any, response: Any) -> Any:
    message, choice = convert(self, response), response.choices[0]
    fields = _fields_of(choice) | _fields_of(choice.message) | _refusal(choice)
    return _ObservedMessage(**dict(message) | fields) if fields else message


async def write_message_stream(convert: Any, self: Any, chunks: Any) -> AsyncIterator[str]:
    last = None
    unsent: dict[str, list[Json]] = defaultdict(list)  # a chunk may become no event, or several

    async def watched() -> AsyncIterator[Any]:
        nonlocal last
        async for chunk in chunks:
            for last in getattr(chunk, "choices", ()):
                for name in _fields_of(last.delta).keys() - _fields_of(last).keys():
                    unsent[name] += getattr(last.delta, name)
            yield chunk

    def edit(event: Json) -> None:
        event.update(_fields_of(last) | unsent)
        unsent.clear()
        if event["type"] == "message_delta":
            event["delta"] |= _refusal(last)

    async for event in convert(self, watched()):
        is_ours = last and (unsent or _fields_of(last) or _refusal(last))
        yield _edited(event, edit) if is_ours else event


def keep_last_turn(append: Any, self: Any, result: RequestOutput) -> None:
    """With built-in tools, each turn is observed alone, and the response has the last one's."""
    if isinstance(output := result.outputs[0], ObservedOutput):
        self.observed = output
        self.num_output_tokens += output.hidden_tokens
        if output.parsed and self.response_parser and not isinstance(self.response_parser, Replay):
            self.response_parser = Replay(self.response_parser, lambda: self.observed)
    append(self, result)


async def write_response(
    respond: Any, self: Any, request: Any, params: Any, results: Any, context: Any, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    response = await respond(self, request, params, results, context, *args, **kwargs)
    if isinstance(response, ResponsesResponse) and hasattr(context, "observed"):
        messages = (item for item in response.output if item.type == "message")
        parts = [part for item in messages for part in item.content if part.type == "output_text"]
        fields = placed_fields(context.observed.fields)
        _set(response, fields)
        if len(parts) == 1:
            cited = url_citations(fields)
            parts[0].annotations += [AnnotationURLCitation(type="url_citation", **c) for c in cited]
        if context.observed.finish_reason == DECLINED:
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails(reason=DECLINED)
    return response


async def write_response_stream(
    stream: Any, self: Any, request: Any, params: Any, results: Any, context: Any, *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:  # fmt: skip
    placer, numbers = Placer(), count()
    try:
        async for event in stream(self, request, params, results, context, *args, **kwargs):
            if hasattr(context, "observed"):
                fields, kind = context.observed.fields, event.type.removeprefix("response.")
                text = event.delta if kind == "output_text.delta" else ""
                is_last = kind in ("completed", "incomplete")
                _set(event, plain_fields(fields) | placer.due(fields, text, is_last))
            next(numbers)
            yield event
    except ValidationError as error:  # vLLM cannot build its own event for a failed request
        if not isinstance(cause := error.__context__, GenerationError):
            raise
        code, number = str(cause.status_code.value), next(numbers)
        yield ResponseErrorEvent(
            type="error", code=code, message=str(cause), param=None, sequence_number=number
        )
