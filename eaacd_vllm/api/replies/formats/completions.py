"""/v1/completions."""

from collections.abc import AsyncIterator
from typing import Any

from vllm.outputs import RequestOutput

from eaacd_vllm.api.replies.formats.shared import (
    Json,
    Latest,
    count_hidden,
    edited_event,
    observed_among,
    set_fields,
)
from eaacd_vllm.observers.spans import Placer, placed_fields, plain_fields


def write_completion(
    respond: Any, self: Any, results: list[RequestOutput], *args: Any, **kwargs: Any
) -> Any:
    response = respond(self, results, *args, **kwargs)
    outputs = [output for result in results for output in result.outputs]
    for choice, output in zip(response.choices, outputs, strict=True):
        echo = max(0, len(choice.text) - len(output.text))
        set_fields(choice, placed_fields(getattr(output, "fields", {}), echo))
    count_hidden(response.usage, outputs)
    return response


async def write_completion_stream(
    stream: Any, self: Any, request: Any, inputs: Any, results: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[str]:
    latest: Latest = {}
    placers: dict[int, Placer] = {}

    async def watched() -> AsyncIterator[Any]:
        async for prompt, result in results:
            latest.update(observed_among(result.outputs, prompt * (request.n or 1)))
            yield prompt, result

    def edit(chunk: Json) -> None:
        own = [latest.get(choice["index"]) for choice in chunk.get("choices", ())]
        count_hidden(chunk.get("usage"), own or latest.values())
        for choice in chunk.get("choices", ()):
            if (output := latest.get(index := choice["index"])) is not None:
                echo = max(0, len(choice["text"]) - len(output.text))  # in the first chunk
                placer = placers.setdefault(index, Placer(echo))
                choice.update(plain_fields(output.fields))
                choice.update(placer.due(output.fields, choice["text"], output.finished()))

    async for event in stream(self, request, inputs, watched(), *args, **kwargs):
        yield edited_event(event, edit) if latest else event
