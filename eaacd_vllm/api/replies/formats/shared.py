"""What the routes' formats have in common."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from eaacd_vllm.api.replies.answer import ObservedOutput

Json = dict[str, Any]
Latest = dict[int, ObservedOutput]  # by choice


def observed_among(outputs: Iterable[Any], first: int = 0) -> Latest:
    return {first + o.index: o for o in outputs if isinstance(o, ObservedOutput)}


def set_fields(target: Any, fields: Json) -> None:
    for name, value in fields.items():
        setattr(target, name, value)


def count_hidden(usage: Any, outputs: Iterable[Any]) -> None:
    """vLLM counts the tokens that it is given, and a bill is for those that were generated."""
    hidden = sum(getattr(output, "hidden_tokens", 0) for output in outputs)
    counts = usage if isinstance(usage, dict) else vars(usage) if usage else {}
    for key in counts.keys() & {"completion_tokens", "total_tokens"}:
        counts[key] += hidden


def edited_event(event: str, edit: Callable[[Json], Any]) -> str:
    """A server-sent event that vLLM has already serialised."""
    head, _, data = event.partition("data: ")
    if not data.startswith("{"):
        return event
    edit(body := json.loads(data))
    return f"{head}data: {json.dumps(body, ensure_ascii=False, separators=(',', ':'))}\n\n"
