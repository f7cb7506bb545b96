"""/v1/chat/completions and its batches. The Messages and Cohere routes are built on it."""

import copy
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import count
from typing import Any

from openai.types.chat.chat_completion_message import Annotation
from vllm.entrypoints.openai.chat_completion.message_assembly import get_echo_content

from eaacd_vllm.api.replies.formats.shared import (
    Json,
    Latest,
    count_hidden,
    observed_among,
    set_fields,
)
from eaacd_vllm.observers.spans import Placer, plain_fields, url_citations
from eaacd_vllm.upstream.parsers import Replay


class _Watched:
    """The outputs that a chat route has taken, and stand-ins for its parsers."""

    def __init__(self, is_streamed: bool) -> None:
        self.latest: Latest = {}
        # A stream parses an output, if at all, before it takes the next.
        self._unparsed: deque[Any] = deque(maxlen=1 if is_streamed else None)

    async def results(self, results: Any, first: int = 0) -> AsyncIterator[Any]:
        async for result in results:
            self.latest.update(observed := observed_among(result.outputs, first))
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
            set_fields(choice, plain_fields(output.fields))
            set_fields(choice.message, due := Placer(echo).due(output.fields, None, is_last=True))
            if annotations := _annotations(due):
                choice.message.annotations = [Annotation(**each) for each in annotations]
    count_hidden(getattr(response, "usage", None), latest.values())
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
            count_hidden(chunk.usage, own if chunk.choices else latest.values())
        for choice in getattr(chunk, "choices", ()):
            index, delta, is_last = choice.index, choice.delta, bool(choice.finish_reason)
            if (output := latest.get(index)) is not None:
                set_fields(choice, plain_fields(output.fields))
                if is_last:
                    set_fields(delta, plain_fields(output.fields))
                elif index not in begun and not output.is_final:
                    set_fields(choice, dict.fromkeys(plain_fields(output.fields)))
            due = placers[index].due(output.fields if output else {}, delta.content, is_last)
            set_fields(delta, due)
            if annotations := _annotations(due):
                delta.annotations = [{"index": next(annotated[index])} | a for a in annotations]
            begun.add(index)
        yield chunk
