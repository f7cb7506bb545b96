"""Follows an answer token by token, to learn which tokens spell the content that the client gets.

Offsets are in the raw text, with its reasoning and tool calls, unless they are said to be in the
content.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from eaacd_vllm.api.replies.parsers import Parsed, RouteParser
from eaacd_vllm.messages import Span

Spelled = tuple[range, str]  # some of the answer's tokens, by place, and their share of the content


class _Part(NamedTuple):
    """A stretch of the content."""

    content_start: int
    length: int
    raw: Span  # as long as that, unless the parser rewrote it


class Content:
    def __init__(self, tokenizer: Any, request: Any, parser: RouteParser | None) -> None:
        # vLLM's own takes a whole step at once, and a request may turn it off.
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._tokenizer = tokenizer
        self._parse = parser and parser.streaming(request.prompt_token_ids)
        self.token_spans: list[Span] = []  # tokens that share a character have the same span
        self._unspelled = 0  # further tokens, whose character is not yet complete
        self.raw = ""  # so far, less what may yet turn out to be a stop string
        self._parts: list[_Part] = []
        self._length = 0  # of the content
        self._parsed = 0  # no further content comes from before this
        self._has_ended = False
        self.calls_tools = False

    def read(self, tokens: Sequence[int], ends: bool, at_stop_token: bool) -> Iterator[Spelled]:
        """One step's tokens. `ends` says that the engine ended the answer with the last."""
        for left, token in zip(range(len(tokens) - 1, -1, -1), tokens, strict=True):
            start = len(self._detokenizer.output_text)
            stop_string = self._detokenizer.update([token], at_stop_token and not left)
            self._note_span(token, start, len(self._detokenizer.output_text))
            yield from self._advance(token, bool(stop_string) or (ends and not left))

    def finish(self) -> Iterator[Spelled]:
        if not self._has_ended:
            yield from self._advance(None, True)
        # The bytes of a character that was cut off go with the one before it.
        self.token_spans += [(max(0, len(self.raw) - 1), len(self.raw))] * self._unspelled
        self._unspelled = 0

    def raw_offset(self, in_content: int) -> int:
        """No raw text before the result becomes content at or after `in_content`."""
        if in_content >= self._length:
            return self._parsed
        return next(self.raw_spans((in_content, in_content + 1)))[0]

    def raw_spans(self, in_content: Span) -> Iterator[Span]:
        start, end = in_content
        first = bisect_right(self._parts, start, key=lambda part: part.content_start) - 1
        for place in range(first, len(self._parts)):
            at, length, (raw_start, raw_end) = self._parts[place]
            if at >= end:
                return
            if raw_end - raw_start == length:
                yield raw_start + max(0, start - at), raw_start + min(length, end - at)
            else:
                yield raw_start, raw_end

    def _note_span(self, token: int, start: int, end: int) -> None:
        if end > start:
            self.token_spans += [(start, end)] * (self._unspelled + 1)
            self._unspelled = 0
        elif self._unspelled or "\ufffd" in self._tokenizer.decode([token]):
            self._unspelled += 1
        else:  # a special token, or the end of a stop string
            self.token_spans.append((start, start))

    def _advance(self, token: int | None, is_last: bool) -> Iterator[Spelled]:
        new = self._detokenizer.get_next_output_text(is_last, delta=True)
        self.raw += new
        self._has_ended = is_last
        parsed = self._parse(new, token, is_last) if self._parse else Parsed(new)
        self.calls_tools |= parsed.calls_tools
        if parsed.content:
            yield from self._add_content(parsed.content, follows_other_text=parsed.reasons)
        elif parsed.reasons or parsed.calls_tools:
            self._parsed = max(self._parsed, len(self.raw) - len(new))

    def _add_content(self, text: str, follows_other_text: bool) -> Iterator[Spelled]:
        """A parser returns text without its place, and may have kept it back for a few tokens."""
        start = self._parsed
        if follows_other_text or not self.raw.startswith(text, start):
            start = self.raw.rfind(text, start)
        raw = (start, start + len(text)) if start >= 0 else (self._parsed, len(self.raw))
        self._parts.append(_Part(self._length, len(text), raw))
        self._length, self._parsed = self._length + len(text), raw[1]
        if start < 0:
            yield range(max(0, len(self.token_spans) - 1), max(1, len(self.token_spans))), text
            return
        while start < raw[1]:
            first = bisect_right(self.token_spans, start, key=lambda span: span[1])
            span = self.token_spans[first]
            last = bisect_right(self.token_spans, span, lo=first)
            yield range(first, last), self.raw[start : min(span[1], raw[1])]
            start = span[1]
