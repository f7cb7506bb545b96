"""A route's parser, which alone can tell an answer's content from its reasoning and tool calls.

An answer whose text is read is parsed once, by us, and the route is given the result through a
`Replay`. So the content that a client gets is the very text that was judged.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm.entrypoints.generate.base.protocol import DeltaMessage


class Parsed(NamedTuple):
    """What a parser made of one token, or of a whole answer."""

    reasoning: str | None = None
    content: str | None = None
    tool_calls: Sequence[Any] | None = None
    delta: DeltaMessage | None = None  # the parser's own, which may have further fields


class RouteParser(NamedTuple):
    make: Callable[[], Any]  # a parser keeps state, so each answer needs its own
    body: Any
    auto_tools: bool
    finds_reasoning: bool
    by_token: bool  # the route parses token by token even if it does not stream

    @classmethod
    def of(cls, route: Any, body: Any) -> "RouteParser | None":
        """Of the chat or the Responses route."""
        is_chat = hasattr(body, "messages")
        if not (is_chat or hasattr(body, "input")):
            return None
        if (kind := route.parser_cls if is_chat else route.parser) is None:
            return None

        def make() -> Any:
            new = route._make_parser if is_chat else route._make_response_parser
            return new(body, route.renderer.tokenizer, route._effective_chat_template_kwargs(body))

        reasons, by_token = kind.reasoning_parser_cls is not None, not is_chat and route.use_harmony
        return cls(make, body, route.enable_auto_tools, reasons, by_token)

    @property
    def offers_tools(self) -> bool:
        return bool(self.body.tools) and self.body.tool_choice != "none"


class Parsing:
    """Of one answer, either token by token or whole."""

    def __init__(self, route: RouteParser, prompt: Sequence[int]) -> None:
        self._route, self._prompt, self.parser = route, prompt, route.make()
        self.parser.set_prompt_token_ids(prompt)
        self.tokens: list[int] = []

    def token(self, text: str, tokens: Sequence[int], is_last: bool) -> Parsed:
        self.tokens += tokens
        body, prompt = self._route.body, self._prompt
        delta = self.parser.parse_delta(text, [*tokens], body, prompt, finished=is_last)
        return (
            Parsed(delta.reasoning, delta.content, delta.tool_calls, delta) if delta else Parsed()
        )

    def whole(self, text: str, tokens: Sequence[int]) -> Parsed:
        self.tokens += tokens
        return Parsed(*self.parser.parse(text, self._route.body, self._route.auto_tools, tokens))


class Replay:
    """Stands in for a route's parser. `next_output` gives the output that the route is parsing,
    and if we have not parsed that, the route's own parser does."""

    def __init__(self, parser: Any, next_output: Callable[[], Any]) -> None:
        self._parser, self._next_output = parser, next_output
        self._parsing: Parsing | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def parse(self, *args: Any, **kwargs: Any) -> Any:
        return self._parser.parse(*args, **kwargs) if (ours := self._ours()) is None else ours[:3]

    def parse_delta(self, *args: Any, **kwargs: Any) -> DeltaMessage | None:
        if (ours := self._ours()) is None:
            return self._parser.parse_delta(*args, **kwargs)
        filled = {name: value for name, value in ours._asdict().items() if value}
        return ours.delta or (DeltaMessage(**filled) if filled else None)

    def count_reasoning_tokens(self, tokens: Sequence[int]) -> int:
        if self._parsing is None:
            return self._parser.count_reasoning_tokens(tokens)
        return self._parsing.parser.count_reasoning_tokens(self._parsing.tokens)

    def _ours(self) -> Parsed | None:
        output = self._next_output()
        self._parsing = getattr(output, "parsing", None)
        if self._parsing and not output.is_edited:  # Cohere's parser keeps citations of the text
            self._parser = self._parsing.parser
        return getattr(output, "parsed", None)
