"""Takes what a reader drops out of vLLM's outputs: its text, its tokens and their scores."""

import math
from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import replace

from vllm.outputs import CompletionOutput

from eaacd_vllm.api.replies.content import Content
from eaacd_vllm.messages import Span
from eaacd_vllm.observers.base import Reader


class Editor:
    """Give it each of an answer's outputs in order: its deltas, or the one whole output."""

    def __init__(self, content: Content, readers: Sequence[Reader]) -> None:
        self._content, self._readers = content, readers
        self._seen = [0] * len(readers)  # of each one's dropped spans
        self._dropped: list[Span] = []  # in the raw text, sorted
        self._text_done = self._tokens_done = 0
        self._logprob = 0.0

    def take(
        self, output: CompletionOutput, has_ended: bool
    ) -> tuple[CompletionOutput, CompletionOutput | None]:
        """The part of `output` that is settled, edited; and the rest, to give again later."""
        self._note_dropped()
        characters, tokens = len(output.text), len(output.token_ids)
        if not has_ended:
            settled = self._content.raw_offset(min(reader.settled() for reader in self._readers))
            spelled = bisect_right(self._content.token_spans, settled, key=lambda span: span[1])
            characters = min(characters, max(0, settled - self._text_done))
            tokens = min(tokens, max(0, spelled - self._tokens_done))
        text = self._kept(self._text_done, output.text[:characters])
        kept = [place for place in range(tokens) if self._keeps_token(self._tokens_done + place)]
        self._text_done += characters
        self._tokens_done += tokens

        part = _with(output, text, kept)
        if part.logprobs is not None:
            chosen = zip(part.logprobs, part.token_ids, strict=True)
            self._logprob += math.fsum(top[token].logprob for top, token in chosen)
        part.cumulative_logprob = None if part.logprobs is None else self._logprob
        if (characters, tokens) == (len(output.text), len(output.token_ids)):
            return part, None
        return part, _with(output, output.text[characters:], range(tokens, len(output.token_ids)))

    def _note_dropped(self) -> None:
        for place, reader in enumerate(self._readers):
            for in_content in reader.dropped[self._seen[place] :]:
                for span in self._content.raw_spans(in_content):
                    insort(self._dropped, span)
            self._seen[place] = len(reader.dropped)

    def _kept(self, start: int, text: str) -> str:
        """What is left of `text`, which stands at `start` in the raw text."""
        parts, reached = [], 0
        first = bisect_right(self._dropped, start, key=lambda span: span[1])
        for place in range(first, len(self._dropped)):
            drop_start, drop_end = (edge - start for edge in self._dropped[place])
            if drop_start >= len(text):
                break
            parts.append(text[reached : max(reached, drop_start)])
            reached = max(reached, drop_end)
        return "".join([*parts, text[reached:]])

    def _keeps_token(self, place: int) -> bool:
        """A token may lose a space and stay, as the first of the sentence after a dropped one."""
        start, end = self._content.token_spans[place]
        text = self._content.raw[start:end]
        kept = self._kept(start, text)
        return kept == text or (bool(kept) and kept.split() == text.split())


def _with(output: CompletionOutput, text: str, places: Sequence[int]) -> CompletionOutput:
    """With only these of its tokens. Other records of each token cannot be cut, so they go."""
    logprobs = None if output.logprobs is None else [output.logprobs[place] for place in places]
    tokens = [output.token_ids[place] for place in places]
    blank = dict.fromkeys(vars(output).keys() & {"routed_experts", "sampling_mask", "aux_objects"})
    return replace(output, text=text, token_ids=tokens, logprobs=logprobs, **blank)
