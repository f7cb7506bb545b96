"""Writes the fields of `answers.ObservedOutput` into the replies of vLLM's routes."""

import json
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.openai.responses.protocol import IncompleteDetails, ResponsesResponse
from vllm.outputs import RequestOutput

from eaacd_vllm.api import tool_calls
from eaacd_vllm.api.answers import DECLINED, ObservedOutput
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
    outputs = (output for result in results for output in result.outputs)
    for choice, output in zip(response.choices, outputs, strict=True):
        _set(choice, getattr(output, "fields", {}))
    return response


async def write_completion_stream(
    stream: Any, self: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[str]:
    latest: Latest = {}

    async def watched() -> AsyncIterator[Any]:
        async for prompt, result in results:
            latest.update(_observed(result.outputs, prompt * (request.n or 1)))
            yield prompt, result

    def edit(chunk: Json) -> None:
        for choice in chunk.get("choices", ()):
            if choice["index"] in latest:
                choice.update(latest[choice["index"]].fields)

    async for event in stream(self, request, inputs, watched(), *args, **kwargs):
        yield _edited(event, edit) if latest else event


async def _watched_chat(results: Any, latest: Latest, first: int = 0) -> AsyncIterator[Any]:
    """A parser could take `decline_text` for reasoning or a tool call, so it sees no text."""
    async for result in results:
        latest.update(_observed(result.outputs, first))
        result.outputs = [
            replace(o, text="") if o.finish_reason == DECLINED else o for o in result.outputs
        ]
        yield result


def _complete_choice(choice: Any, message: Any, output: ObservedOutput) -> None:
    _set(choice, output.fields)
    if choice.finish_reason == DECLINED:
        message.content = (message.content or "") + output.text  # after any echo
        if message.tool_calls:  # a named tool is called even with no arguments
            message.tool_calls = []


def _completed_chat(response: Any, latest: Latest) -> Any:
    for choice in getattr(response, "choices", ()):  # an error has none
        if choice.index in latest:
            _complete_choice(choice, choice.message, latest[choice.index])
    return response


async def write_chat(
    respond: Any, self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
) -> Any:
    latest: Latest = {}
    response = await respond(self, request, _watched_chat(results, latest), *args, **kwargs)
    return _completed_chat(response, latest)


async def write_chat_batch(
    respond: Any, self: Any, request: Any, each: Any, *args: Any, **kwargs: Any
) -> Any:
    latest: Latest = {}
    each = [_watched_chat(results, latest, prompt) for prompt, results in enumerate(each)]
    return _completed_chat(await respond(self, request, each, *args, **kwargs), latest)


async def write_chat_stream(
    stream: Any, self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """The `openai` client's stream helper keeps the fields of a choice's first chunk for good, and
    sums those of its deltas. So the first has them only if final, and only the last delta does."""
    latest: Latest = {}
    begun: set[int] = set()
    async for chunk in stream(self, request, _watched_chat(results, latest), *args, **kwargs):
        for choice in getattr(chunk, "choices", ()):
            if (output := latest.get(choice.index)) is not None:
                _complete_choice(choice, choice.delta, output)
                if choice.finish_reason:
                    _set(choice.delta, output.fields)
                elif choice.index not in begun and not output.is_final:
                    _set(choice, dict.fromkeys(output.fields))
            begun.add(choice.index)
        yield chunk


class _ObservedMessage(AnthropicMessagesResponse):
    model_config = ConfigDict(extra="allow")

    stop_reason: Any = None


def _fields_of(choice: Any) -> Json:
    """The Messages route converts a chat completion, whose choice has its fields by now."""
    extra = getattr(choice, "model_extra", None) or {}
    return {name: value for name, value in extra.items() if value is not None}


def _refusal(choice: Any) -> Json:
    return {"stop_reason": "refusal"} if choice.finish_reason == DECLINED else {}


def write_message(convert: Any, self: Any, response: Any) -> Any:
    message, choice = convert(self, response), response.choices[0]
    fields = _fields_of(choice) | _refusal(choice)
    return _ObservedMessage(**dict(message) | fields) if fields else message


async def write_message_stream(convert: Any, self: Any, chunks: Any) -> AsyncIterator[str]:
    last = None

    async def watched() -> AsyncIterator[Any]:
        nonlocal last
        async for chunk in chunks:
            last = next(iter(getattr(chunk, "choices", ())), last)
            yield chunk

    def edit(event: Json) -> None:
        event.update(_fields_of(last))
        if event["type"] == "message_delta":
            event["delta"] |= _refusal(last)

    async for event in convert(self, watched()):
        yield _edited(event, edit) if last and (_fields_of(last) or _refusal(last)) else event


def keep_last_turn(append: Any, self: Any, result: RequestOutput) -> None:
    """With built-in tools, each turn is observed alone, and the response has the last one's."""
    if isinstance(output := result.outputs[0], ObservedOutput):
        self.observed = output
        if output.finish_reason == DECLINED:
            self.response_parser = None
    append(self, result)


async def write_response(
    respond: Any, self: Any, request: Any, params: Any, results: Any, context: Any, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    response = await respond(self, request, params, results, context, *args, **kwargs)
    if isinstance(response, ResponsesResponse) and hasattr(context, "observed"):
        _set(response, context.observed.fields)
        if context.observed.finish_reason == DECLINED:
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails(reason=DECLINED)
    return response


async def write_response_stream(
    stream: Any, self: Any, request: Any, params: Any, results: Any, context: Any, *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:  # fmt: skip
    tool_calls.use_test_of(context.response_parser)
    async for event in stream(self, request, params, results, context, *args, **kwargs):
        if hasattr(context, "observed"):
            _set(event, context.observed.fields)
        yield event
