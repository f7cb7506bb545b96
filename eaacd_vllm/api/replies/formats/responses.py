"""/v1/responses."""

from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from openai.types.responses import ResponseErrorEvent
from openai.types.responses.response_output_text import AnnotationURLCitation
from vllm.entrypoints.openai.responses.protocol import IncompleteDetails, ResponsesResponse
from vllm.exceptions import GenerationError
from vllm.outputs import RequestOutput

from eaacd_vllm.api.replies.answer import DECLINED, ObservedOutput
from eaacd_vllm.api.replies.formats.shared import set_fields
from eaacd_vllm.observers.spans import Placer, placed_fields, plain_fields, url_citations
from eaacd_vllm.upstream.parsers import Replay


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
        set_fields(response, fields)
        if len(parts) == 1:
            cited = url_citations(fields)
            parts[0].annotations += [AnnotationURLCitation(type="url_citation", **c) for c in cited]
        if context.observed.finish_reason == DECLINED:
            response.status = "incomplete"
            response.incomplete_details = IncompleteDetails(reason=DECLINED)
    return response


class _Failed(Exception):
    """Carries a failure past vLLM's own handler, which breaks the stream off without an event."""


async def write_response_stream(
    stream: Any, self: Any, request: Any, params: Any, results: Any, context: Any, *args: Any,
    **kwargs: Any,
) -> AsyncIterator[Any]:  # fmt: skip
    async def watched() -> AsyncIterator[Any]:
        try:
            async for result in results:
                yield result
        except GenerationError as error:
            raise _Failed(error.status_code.value, str(error)) from error

    placer, numbers = Placer(), count()
    try:
        async for event in stream(self, request, params, watched(), context, *args, **kwargs):
            if hasattr(context, "observed"):
                fields, kind = context.observed.fields, event.type.removeprefix("response.")
                text = event.delta if kind == "output_text.delta" else ""
                is_last = kind in ("completed", "incomplete")
                set_fields(event, plain_fields(fields) | placer.due(fields, text, is_last))
            next(numbers)
            yield event
    except _Failed as failed:
        (code, message), number = failed.args, next(numbers)
        yield ResponseErrorEvent(
            type="error", code=str(code), message=message, param=None, sequence_number=number
        )
