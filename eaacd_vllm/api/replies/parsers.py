"""Lends observers the parser of an answer's route, which alone can tell its content from its
reasoning and its tool calls."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

logger = logging.getLogger(f"vllm.{__name__}")

_LENT = "eaacd_route_parser"  # our attribute on a parser of vLLM's


class Parsed(NamedTuple):
    """What a parser made of one delta."""

    content: str = ""
    reasons: bool = False
    calls_tools: bool = False


class RouteParser:
    """A parser keeps state, so each use makes its own. All run in the loop that serves every
    request, so none may raise."""

    def __init__(self, make: Callable[[], Any], request: Any, auto_tools: bool) -> None:
        self._make, self._request, self._auto_tools = make, request, auto_tools
        self._offers_tools = bool(request.tools) and request.tool_choice != "none"
        # Read now: vLLM goes on to write the tools' own grammar into the request.
        formats = (
            getattr(request, "response_format", None),
            getattr(getattr(request, "text", None), "format", None),
            request.structured_outputs,
        )
        asks_for_format = any(x and getattr(x, "type", "") != "text" for x in formats)
        self.grammar_is_for_tools = self._offers_tools and not asks_for_format

    def only_calls_tools(self, text: str, tokens: Sequence[int]) -> bool:
        if not self._offers_tools:
            return False
        try:
            _, content, calls = self._make().parse(text, self._request, self._auto_tools, tokens)
        except Exception:
            logger.exception("Could not parse an answer for tool calls, so it is judged as text.")
            return False
        return bool(calls) and not (content or "").strip()

    def streaming(self, prompt: Sequence[int]) -> Callable[[str, int | None, bool], Parsed]:
        """A function of a token's text, the token, and whether the answer ends with it."""
        parser = self._make()

        def parse(text: str, token: int | None, is_last: bool) -> Parsed:
            nonlocal parser
            if parser is None:
                return Parsed(text)
            tokens = [] if token is None else [token]
            try:
                delta = parser.parse_delta(text, tokens, self._request, prompt, finished=is_last)
            except Exception:
                logger.exception("Could not parse an answer, so the rest is judged as content.")
                parser = None
                return Parsed(text)
            if delta is None:
                return Parsed()
            return Parsed(delta.content or "", bool(delta.reasoning), bool(delta.tool_calls))

        return parse


_current: ContextVar[RouteParser | None] = ContextVar("eaacd_route_parser", default=None)


def current() -> RouteParser | None:
    """That of the request which this task serves. Without one, all of an answer is content."""
    return _current.get()


def resume_with(parser: Any) -> None:
    """For a route that streams in another task than the one that made its parser."""
    _current.set(getattr(parser, _LENT, None))


def lend_parser(make: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    another = functools.partial(make, self, request, *args, **kwargs)
    if (parser := another()) is not None:
        setattr(parser, _LENT, RouteParser(another, request, self.enable_auto_tools))
    resume_with(parser)
    return parser
