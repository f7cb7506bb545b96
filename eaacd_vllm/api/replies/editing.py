"""Lets out the parts of an answer that its readers have settled, less what they have dropped.

A token, with its log-probabilities, goes out only if it spells content that was kept, reasoning or
a marker. So text that a parser swallowed, and that no reader saw, cannot leave that way either.
"""

from collections.abc import Iterator, Sequence
from itertools import compress

from eaacd_vllm.api.replies.transcript import REASONING, Part, Transcript
from eaacd_vllm.observers.base import Reader
from eaacd_vllm.upstream.parsers import Parsed


class Editor:
    def __init__(self, transcript: Transcript, readers: Sequence[Reader]) -> None:
        self._transcript, self._readers = transcript, readers
        self._seen = [0] * len(readers)  # of each one's dropped spans
        self._stays = bytearray()  # for each character of the content
        self._content_done = self._tokens_done = 0
        self._last_token_stays = True

    def take(self, has_ended: bool) -> Iterator[Part]:
        """The last part of an answer that has ended is always given, even if it is empty."""
        self._note_dropped()
        parts, length = self._transcript.parts, self._transcript.length
        settled = length if has_ended else min(reader.settled() for reader in self._readers)
        while parts:
            parsed, tokens, _ = parts.popleft()
            reasoning, content, calls, _ = parsed
            start, size = self._content_done, len(content or "")
            ready = max(0, min(size, settled - start))
            self._content_done += ready
            if content:
                if ready < size:
                    parts.appendleft(Part(Parsed(None, content[ready:], calls), tokens, ""))
                    calls = None
                content = "".join(compress(content, self._stays[start : start + ready])) or None
            is_last = has_ended and not parts
            kept = [*self._kept_tokens(tokens[-1] + 1 if tokens else 0, is_last)]
            if reasoning or content or calls or kept or is_last:
                yield _part(Parsed(reasoning, content, calls), kept)
            if ready < size:
                return

    def _note_dropped(self) -> None:
        self._stays += b"\1" * (self._transcript.length - len(self._stays))
        for place, reader in enumerate(self._readers):
            for start, end in reader.dropped[self._seen[place] :]:
                self._stays[start:end] = bytes(end - start)
            self._seen[place] = len(reader.dropped)

    def _kept_tokens(self, limit: int, is_last: bool) -> Iterator[int]:
        """Of those before `limit` whose fate is known. Tokens that share a character share it."""
        transcript = self._transcript
        limit = len(transcript.tokens) if is_last else limit
        for place in range(self._tokens_done, limit):
            span = transcript.span(range(place, place + 1))
            text, places = transcript.raw[span], transcript.places[span]
            if len(places) < len(text) or max(places, default=-1) >= self._content_done:
                return
            if text:
                # A token may lose a space and stay, as the first of the sentence after a drop.
                said = [at for at, c in zip(places, text, strict=True) if not c.isspace()] or places
                stays = all(at == REASONING or (at >= 0 and self._stays[at]) for at in said)
                self._last_token_stays = stays or (max(said) < 0 and transcript.is_marker(place))
            elif not (is_last and place == limit - 1):
                continue
            for each in range(self._tokens_done, place + 1):
                is_silent = each < place or not text
                if self._last_token_stays or (is_silent and transcript.is_marker(each)):
                    yield each
            self._tokens_done = place + 1


def _part(parsed: Parsed, tokens: Sequence[int]) -> Part:
    """A route logs the text, may return it raw, and skips an output that has none."""
    functions = (getattr(call, "function", call) for call in parsed.tool_calls or ())
    calls = "".join(f"{each.name or ''}{each.arguments or ''}" for each in functions if each)
    return Part(parsed, tokens, f"{parsed.reasoning or ''}{parsed.content or ''}{calls}")
