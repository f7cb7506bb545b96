"""Reads messages in any wire format as plain `{"role", "content"}` turns, going by their shape.

The formats are Chat Completions, Responses, Anthropic Messages and OpenTelemetry's GenAI messages.
The SDKs' types do not serve here: they refuse a message from which an export has dropped a field.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.tables.template import column_name

ATTACHMENT = "attachment"  # the role of a part that is not text. Only the person who marks sees it
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "bot", "model", "gpt"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
    **{role: role for role in ("system", "developer")},
}
KNOWN_ROLES = {*_ROLES.values(), ATTACHMENT, "function_call"}
_RESULT = re.compile(r".*(_call_output|tool_result)|tool_call_response|search_result|document")
_PART = re.compile(rf"(.*_)?(text|image)|{_RESULT.pattern}")
_UNSEEN = re.compile(r".*(thinking|reasoning|tool_use|_call)")  # the reader of a reply sees none
_TEXT = ("text", "refusal", "content", "parts", "output", "response", "result", "results", "value")
_STREAM = re.compile(r"\s*(event|data):")
_OTLP_VALUE = re.compile(r"(string|int|double|bool|array|kvlist)_?[vV]alue")


def decoded(value: Any) -> Any:
    """Exports hold objects as JSON, as Python prints them, or as OTLP's keys and values."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        for load in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decoded(load(value.strip()))
    if is_objects(value) and all(each.keys() == {"key", "value"} for each in value):
        return {str(each["key"]): decoded(each["value"]) for each in value}
    if isinstance(value, dict) and len(value) == 1 and _OTLP_VALUE.fullmatch(str(*value)):
        (inner,) = value.values()
        inner = decoded(inner.get("values") if isinstance(inner, dict) else inner)
        return [*map(decoded, inner)] if isinstance(inner, list) else inner
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        return value[0]  # a batch of one chat
    return value


def is_objects(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(x, dict) for x in value)


def is_chat(value: Any) -> bool:
    return is_objects(value) and any(_role(_fields(each)) for each in value)


def turns(messages: list[Json]) -> list[Json]:
    return [turn for message in messages for turn in _turns(_fields(message))]


def response_turns(value: Any) -> list[Json] | None:
    """Those of a message, a list of them or of choices, or a stream. None for anything else."""
    if isinstance(value, str) and _STREAM.match(value):
        lines = (line.strip() for line in value.split("\n"))
        events = (decoded(line[5:]) for line in lines if line.startswith("data:"))
        value = [event for event in events if isinstance(event, dict)]
    items = [value] if isinstance(value, dict) else value
    if not is_objects(items):
        return None
    if pieces := [piece for event in items for piece in _streamed(event)]:
        return [{"role": "assistant", "content": "".join(pieces)}]
    if isinstance(message := items[0].get("message"), dict):  # the first of `choices`
        return turns([{"role": "assistant"} | message])
    if is_chat(items):
        return turns(items)
    kinds = [_kind(each) for each in items]
    if all(kind == "text" or _UNSEEN.fullmatch(kind) for kind in kinds):  # a message's bare parts
        return turns([{"role": "assistant", "content": items}])
    return [] if "error" in kinds or items[0].get("error") else None


def text_in(value: Any) -> str:
    """Of a part, a list of parts or a tool's result. A result with other fields stays JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    parts = [value] if isinstance(value, dict) else value
    if not (is_objects(parts) and all(_PART.fullmatch(_kind(part)) for part in parts)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "\n".join(filter(None, (text_in(_content(part)) for part in parts)))


def _fields(message: Json) -> Json:
    """LangChain keeps them one level down."""
    inner = message.get("kwargs") or message.get("data")
    if not isinstance(inner, dict) or "role" in message:
        return message
    name = message["id"][-1] if isinstance(message.get("id"), list) and message["id"] else ""
    return {"type": _kind(message) if not name else str(name).split("Message")[0].lower()} | inner


def _kind(part: Json) -> str:
    return kind if isinstance(kind := part.get("type"), str) else ""


def _content(part: Json) -> Any:
    if _kind(part) == "document" and isinstance(source := part.get("source"), dict):
        return source.get("data") if _kind(source) == "text" else source.get("content")
    return next((part[key] for key in _TEXT if part.get(key) not in (None, "")), None)


def _role(message: Json) -> str:
    written = message.get("role") or ("value" in message and message.get("from"))
    if isinstance(written, str):
        return _ROLES.get(role := column_name(written), role)
    kind = _kind(message)
    if kind.endswith("_call_output") or (kind.endswith("_call") and _content(message)):
        return "tool"  # Responses puts a built-in tool's results in its call
    return _ROLES.get(kind, "") if "content" in message else ""


def _turns(message: Json) -> Iterator[Json]:
    """A tool's results become turns of their own, before the text of the message that has them."""
    if not (role := _role(message)):
        return
    content = _content(message)
    if role == "tool":
        yield {"role": role, "content": text_in(content)}
        return
    parts = content if isinstance(content, list) else [content]
    texts, has_results = [], False
    for part in filter(None, parts):
        kind = _kind(part) if isinstance(part, dict) else "text"
        if _RESULT.fullmatch(kind) and (kind != "document" or _content(part)):
            has_results = True
            yield {"role": "tool", "content": text_in(part)}
        elif kind.endswith(("text", "refusal")) or (not kind and "text" in part):
            texts.append(text_in(_content(part) if isinstance(part, dict) else part))
        elif not _UNSEEN.fullmatch(kind):
            yield {"role": ATTACHMENT, "content": json.dumps(part, default=str)[:2000]}
    # Anthropic cuts a sentence into blocks wherever a citation starts or ends.
    is_cited = any(isinstance(part, dict) and part.get("citations") for part in parts)
    if texts or not has_results:
        yield {"role": role, "content": ("" if is_cited else "\n").join(texts)}


def _streamed(event: Json) -> Iterator[str]:
    """The text that an event adds. Empty if it is a delta of something else, such as a call."""
    for choice in event["choices"] if is_objects(event.get("choices")) else ():
        if isinstance(choice.get("delta"), dict) and not choice.get("index"):
            yield text_in(choice["delta"].get("content"))
    if _kind(event).endswith("delta"):
        delta = event.get("delta")
        is_text = _kind(event) == "response.output_text.delta"
        yield text_in(delta.get("text") if isinstance(delta, dict) else delta if is_text else "")
