"""Spells an answer's tokens, parses them as their route would, and shows readers the content.

There are two texts. The *raw* one is all that the tokens spell. The *content* is what the parser
leaves of it, without reasoning and tool calls, and is the only one that a reader knows.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm.outputs import CompletionOutput
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.observers.base import Reader
from eaacd_vllm.upstream.parsers import Parsed, Parsing

REASONING, UNPLACED = -1, -2  # the places of raw characters that are not content
_MARKER = re.compile(r"\s*(<\S+>|\[[A-Z_/]+\])\s*")


class Part(NamedTuple):
    parsed: Parsed
    tokens: Sequence[int]  # their places in the answer
    text: str  # raw


class Transcript:
    def __init__(
        self, request: ApiRequest, parsing: Parsing | None, readers: Sequence[Reader]
    ) -> None:
        # vLLM's own takes a whole step at once, and a request may turn it off.
        self._speller = IncrementalDetokenizer.from_new_request(
            request.tokenizer, request.engine_request
        )
        self._tokenizer, self._parsing, self._readers = request.tokenizer, parsing, readers
        self.tokens: list[int] = []
        self._ends = [0]  # token n spells raw[ends[n] : ends[n + 1]]
        self._parsed_tokens = 0
        self.raw = ""  # less what may yet turn out to be a stop string
        self.places: list[int] = []  # for each raw character that the parser is past
        self.parts: deque[Part] = deque()  # for the caller to take
        self.length = 0  # of the content
        self.calls_tools = False

    def add(self, output: CompletionOutput, is_whole: bool) -> None:
        is_last = output.finished()
        self._spell(output)
        if is_whole:
            parse = self._parsing.whole if self._parsing else lambda text, _: Parsed(content=text)
            self._add_part(parse(self.raw, self.tokens), range(len(self.tokens)))
        else:
            # A token waits for all of its text, since parsers expect the two together.
            first, end = self._parsed_tokens, bisect_right(self._ends, len(self.raw)) - 1
            singles = [range(place, place + 1) for place in range(first, end)]
            for places in singles or [range(end, end)] * is_last:
                self._add_part(self._parse(places, is_last and places.stop == end), places)
            self._parsed_tokens = end
        if is_last:
            self.places += [UNPLACED] * (len(self.raw) - len(self.places))
            for reader in self._readers:
                reader.end_text()

    def span(self, tokens: range) -> slice:
        """Of the raw text. A token that ends no character spells nothing."""
        return slice(self._ends[tokens.start], self._ends[tokens.stop])

    def is_marker(self, place: int) -> bool:
        """Whether the token is one such as </think>, which says nothing."""
        return bool(_MARKER.fullmatch(self._tokenizer.decode([self.tokens[place]])))

    def _spell(self, output: CompletionOutput) -> None:
        at_stop_token = output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
        for count, token in enumerate(output.token_ids, 1):
            self._speller.update([token], at_stop_token and count == len(output.token_ids))
            self._ends.append(len(self._speller.output_text))
        self.tokens += output.token_ids
        self.raw += self._speller.get_next_output_text(output.finished(), delta=True)
        if output.finished():
            self._ends = [min(end, len(self.raw)) for end in self._ends]

    def _parse(self, places: range, is_last: bool) -> Parsed:
        text = self.raw[self.span(places)]
        if self._parsing is None:
            return Parsed(content=text)
        return self._parsing.token(text, self.tokens[places.start : places.stop], is_last)

    def _add_part(self, parsed: Parsed, tokens: range) -> None:
        self.parts.append(Part(parsed, tokens, self.raw[self.span(tokens)]))
        limit = self._ends[tokens.stop]
        for text, start in self._located(parsed.reasoning or "", limit):
            self.places += [REASONING] * (0 if start is None else len(text))
        for text, start in self._located(parsed.content or "", limit):
            self._show(text, start)
        self.calls_tools |= bool(parsed.tool_calls)
        # Content that follows a call, or a marker that the parser took, is a new message.
        is_silent = bool(self._parsing and tokens) and not (parsed.content or parsed.reasoning)
        if self.length and is_silent and (parsed.tool_calls or self.is_marker(tokens[-1])):
            for reader in self._readers:
                reader.add_break()

    def _located(self, text: str, limit: int) -> Iterator[tuple[str, int | None]]:
        """A parser returns text without its place, and may have joined or rewritten parts of it.
        Yields each stretch with its start in the raw text, which `places` then reaches."""
        start = len(self.places)
        if not self.raw.startswith(text, start, limit):
            start = self.raw.rfind(text, start, limit)
        for stretch in re.findall(r"\S+|\s+", text) if start < 0 else filter(None, [text]):
            at = start if start >= 0 else self.raw.find(stretch, len(self.places), limit)
            if at < 0 or (start < 0 and stretch.isspace() and at > len(self.places)):
                yield stretch, None
            else:
                self.places += [UNPLACED] * (at - len(self.places))
                yield stretch, at

    def _show(self, text: str, start: int | None) -> None:
        if start is None:
            pieces = [(range(0), text)]
        else:
            self.places += range(self.length, self.length + len(text))
            pieces = [*self._by_token(start, start + len(text))]
        self.length += len(text)
        for tokens, piece in pieces:
            for reader in self._readers:
                reader.add_text(tokens, piece)

    def _by_token(self, start: int, end: int) -> Iterator[tuple[range, str]]:
        while start < end:
            first = last = bisect_right(self._ends, start) - 1
            while first and self._ends[first - 1] == self._ends[last]:  # they share a character
                if self.is_marker(first - 1):
                    break
                first -= 1
            yield range(first, last + 1), self.raw[start : min(self._ends[last + 1], end)]
            start = self._ends[last + 1]
