"""/v1/messages, which is Anthropic's format."""

from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from pydantic import ConfigDict
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse

from eaacd_vllm.api.replies.answer import DECLINED
from eaacd_vllm.api.replies.formats.shared import Json, edited_event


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
        yield edited_event(event, edit) if is_ours else event
