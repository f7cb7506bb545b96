"""Lets an observer ask whether an answer only calls tools, which only its route's parser knows."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(f"vllm.{__name__}")

Test = Callable[[str, Sequence[int]], bool]  # of an answer's text and tokens

_TEST = "eaacd_only_calls_tools"  # our attribute on a parser
_current: ContextVar[Test | None] = ContextVar("eaacd_tool_test", default=None)


def current_test() -> Test:
    """That of the request which this task serves."""
    return _current.get() or (lambda text, tokens: False)


def use_test_of(parser: Any) -> None:
    """For a route that streams in another task than the one that made its parser."""
    _current.set(getattr(parser, _TEST, None))


def offer_tool_parser(make: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    def only_calls_tools(text: str, tokens: Sequence[int]) -> bool:
        if not request.tools or request.tool_choice == "none":
            return False
        try:
            fresh = make(self, request, *args, **kwargs)  # a parser keeps state
            _, content, calls = fresh.parse(text, request, self.enable_auto_tools, tokens)
        except Exception:  # this runs in the loop that serves every request
            logger.exception("Could not parse an answer for tool calls, so it is judged as text.")
            return False
        return bool(calls) and not (content or "").strip()

    if (parser := make(self, request, *args, **kwargs)) is not None:
        setattr(parser, _TEST, only_calls_tools)
    use_test_of(parser)
    return parser
