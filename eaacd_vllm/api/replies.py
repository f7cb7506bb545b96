"""Writes the verdicts of `verdicts.py` into the replies of vLLM's routes."""

import functools
import json
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.responses import context as contexts
from vllm.entrypoints.openai.responses.protocol import IncompleteDetails, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.outputs import RequestOutput

from eaacd_vllm.api.hooks import wrap
from eaacd_vllm.api.verdicts import DECLINED, JudgedOutput

Json = dict[str, Any]
Latest = dict[int, JudgedOutput]  # by choice


@functools.cache
def hook_replies() -> None:
    @wrap(RequestOutput, "add")  # merges the steps that a slow client has not yet read
    def _(add: Any, self: RequestOutput, later: RequestOutput, aggregate: bool) -> None:
        add(self, later, aggregate)
        latest = _judged(later.outputs)
        for output in (output for output in self.outputs if output.index in latest):
            _set(output, latest[output.index].verdict)

    _hook_completions()
    _hook_chat()
    _hook_messages()
    _hook_responses()


def _judged(outputs: Iterable[Any], first: int = 0) -> Latest:
    return {first + o.index: o for o in outputs if isinstance(o, JudgedOutput)}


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


def _hook_completions() -> None:
    @wrap(OpenAIServingCompletion, "request_output_to_completion_response")
    def _(respond: Any, self: Any, results: list[RequestOutput], *args: Any, **kwargs: Any) -> Any:
        response = respond(self, results, *args, **kwargs)
        outputs = (output for result in results for output in result.outputs)
        for choice, output in zip(response.choices, outputs, strict=True):
            _set(choice, getattr(output, "verdict", {}))
        return response

    @wrap(OpenAIServingCompletion, "completion_stream_generator")
    async def _(
        stream: Any, self: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[str]:
        latest: Latest = {}

        async def watched() -> AsyncIterator[Any]:
            async for prompt, result in results:
                latest.update(_judged(result.outputs, prompt * (request.n or 1)))
                yield prompt, result

        def edit(chunk: Json) -> None:
            for choice in chunk.get("choices", ()):
                choice.update(latest[choice["index"]].verdict)

        async for event in stream(self, request, inputs, watched(), *args, **kwargs):
            yield _edited(event, edit) if latest else event


def _hook_chat() -> None:
    async def watched(results: Any, latest: Latest, first: int = 0) -> AsyncIterator[Any]:
        """A parser could take `decline_text` for reasoning or a tool call, so it sees no text."""
        async for result in results:
            latest.update(_judged(result.outputs, first))
            result.outputs = [
                replace(o, text="") if o.finish_reason == DECLINED else o for o in result.outputs
            ]
            yield result

    def completed(response: Any, latest: Latest, part: str = "message") -> Any:
        for choice in getattr(response, "choices", ()):  # an error has none
            if (output := latest.get(choice.index)) is not None:
                _set(choice, output.verdict)
                if choice.finish_reason == DECLINED:
                    message = getattr(choice, part)
                    message.content = (message.content or "") + output.text  # after any echo
                    if message.tool_calls:  # a named tool is called even with no arguments
                        message.tool_calls = []
        return response

    @wrap(OpenAIServingChat, "chat_completion_full_generator")
    async def _(
        respond: Any, self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        latest: Latest = {}
        response = await respond(self, request, watched(results, latest), *args, **kwargs)
        return completed(response, latest)

    @wrap(OpenAIServingChatBatch, "chat_completion_full_generator_batch")
    async def _(respond: Any, self: Any, request: Any, each: Any, *args: Any, **kwargs: Any) -> Any:
        latest: Latest = {}
        each = [watched(results, latest, prompt) for prompt, results in enumerate(each)]
        return completed(await respond(self, request, each, *args, **kwargs), latest)

    @wrap(OpenAIServingChat, "chat_completion_stream_generator_raw")
    async def _(
        stream: Any, self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        latest: Latest = {}
        async for chunk in stream(self, request, watched(results, latest), *args, **kwargs):
            yield completed(chunk, latest, "delta")


class _JudgedMessage(AnthropicMessagesResponse):
    stop_reason: Any = None
    risk: float
    abstain: bool


def _hook_messages() -> None:
    """This route converts a chat completion, whose choice has its verdict by now."""

    def verdict(choice: Any) -> Json:
        return {k: v for k in ("risk", "abstain") if (v := getattr(choice, k, None)) is not None}

    def refusal(choice: Any) -> Json:
        return {"stop_reason": "refusal"} if choice.finish_reason == DECLINED else {}

    @wrap(AnthropicServingMessages, "messages_full_converter")
    def _(convert: Any, self: Any, response: Any) -> Any:
        message, choice = convert(self, response), response.choices[0]
        fields = verdict(choice) | refusal(choice)
        return _JudgedMessage(**dict(message) | fields) if fields else message

    @wrap(AnthropicServingMessages, "message_stream_converter")
    async def _(convert: Any, self: Any, chunks: Any) -> AsyncIterator[str]:
        last = None

        async def watched() -> AsyncIterator[Any]:
            nonlocal last
            async for chunk in chunks:
                last = next(iter(getattr(chunk, "choices", ())), last)
                yield chunk

        def edit(event: Json) -> None:
            event.update(verdict(last))
            if event["type"] == "message_delta":
                event["delta"] |= refusal(last)

        async for event in convert(self, watched()):
            yield _edited(event, edit) if verdict(last) else event


def _hook_responses() -> None:
    """With built-in tools, each turn is judged alone, and the response has the last one's risk."""
    for kind in (contexts.SimpleContext, contexts.ParsableContext, contexts.HarmonyContext):

        @wrap(kind, "append_output")
        def _(append: Any, self: Any, result: RequestOutput) -> None:
            if isinstance(output := result.outputs[0], JudgedOutput):
                self.judged = output
                if output.finish_reason == DECLINED:
                    self.response_parser = None
            append(self, result)

    @wrap(OpenAIServingResponses, "responses_full_generator")
    async def _(respond: Any, *args: Any, **kwargs: Any) -> Any:
        response, context = await respond(*args, **kwargs), args[4]
        if isinstance(response, ResponsesResponse) and hasattr(context, "judged"):
            _set(response, context.judged.verdict)
            if context.judged.finish_reason == DECLINED:
                response.status = "incomplete"
                response.incomplete_details = IncompleteDetails(reason=DECLINED)
        return response

    @wrap(OpenAIServingResponses, "responses_stream_generator")
    async def _(stream: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        context = args[4]
        async for event in stream(*args, **kwargs):
            if hasattr(context, "judged"):
                _set(event, context.judged.verdict)
            yield event
