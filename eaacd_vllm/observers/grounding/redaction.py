"""Drops sentences from an answer that is still being written, and leaves well-formed Markdown.

It only deletes. The gap after the last piece that was kept stays unsettled until the next one is
kept. Then just enough of the gap stays to put that piece in the blocks where it was.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator

import regex

from eaacd_vllm.observers.grounding.inline import OpenSpans
from eaacd_vllm.observers.grounding.markdown import is_plain
from eaacd_vllm.observers.grounding.sentences import LINE_BREAK, Block, Piece, Sentence, Splitter
from eaacd_vllm.observers.grounding.stops import CITATION

Span = tuple[int, int]

_SAYS_NOTHING = regex.compile(rf"(?:{CITATION}|[\s*_~`#>|=+:.,\\-])*+")
_JSON = regex.compile(r'\{\s*+(?:["\'}]|$)|\[\s*+(?:[\[{]\D|["{]|$|[^\]]*+$|[\w\s.,-]*+\]$)')
_INTERRUPTS_PARAGRAPH = regex.compile(r"[-+*]|1[.)]")
_QUOTE = regex.compile(r"[ \t]*+>")
_BLANK = regex.compile(r"[ \t>]*+")


class Redactor:
    """Call `decide` once for each sentence that `feed` and `finish` return, in order.

    If something was dropped and nothing that says anything is left, all of the text is dropped.
    """

    def __init__(self) -> None:
        self.dropped: list[Span] = []  # sorted and disjoint; only appended to
        self.settled = 0  # nothing before this will be dropped any more
        self.is_broken = False  # no well-formed remainder exists
        self._splitter = Splitter()
        self._is_finished = False
        self._undecided: deque[Piece] = deque()
        self._decisions: deque[bool] = deque()
        # Pieces of one leaf, each with its decision and the earliest piece that it is tied to.
        self._held: list[tuple[Piece, bool, int]] = []
        self._spans = OpenSpans()
        self._last: Piece | None = None  # that was kept
        self._spoiled: Block | None = None  # an item whose very number was flagged
        self._is_json: bool | None = None
        self._has_dropped = self._gap_has_drop = self._says_something = False
        self._cuts: list[Span] = []  # not yet in `dropped`
        self._lengths = [0]  # of the first n spans in `dropped`

    @property
    def text(self) -> str:
        return self._splitter.text

    def feed(self, text: str) -> list[Sentence]:
        return self._queue(self._splitter.feed(text))

    def finish(self) -> list[Sentence]:
        self._is_finished = True
        return self._queue(self._splitter.finish())

    def decide(self, keep: bool) -> None:
        self._decisions.append(keep)
        self._advance()

    def span_left(self, sentence: Sentence) -> Span:
        """Its span in what is left, empty if it was dropped. Ask once `settled` reaches its end."""
        start, body, end = map(self._place, (sentence.start, sentence.body, sentence.end))
        return start if body < end else end, end

    def _place(self, at: int) -> int:
        count = bisect_left(self.dropped, (at,))
        return at - self._lengths[count] + (max(self.dropped[count - 1][1] - at, 0) if count else 0)

    def _queue(self, sentences: list[Sentence]) -> list[Sentence]:
        self._undecided += self._splitter.pieces
        self._advance()
        return sentences

    def _advance(self) -> None:
        while self._undecided and (self._decisions or not self._undecided[0].sentence):
            piece = self._undecided.popleft()
            keep = not piece.sentence or self._decisions.popleft() or piece.line.kind == "code"
            self._hold(piece, keep)
        if self._is_finished and not self._undecided and self.settled < len(self.text):
            self._end()
        elif self._says_something and self._last and not self._is_json:
            self._settle(self._last.end)

    def _hold(self, piece: Piece, keep: bool) -> None:
        """Until it is known which other pieces must share its fate."""
        kind, words = piece.line.kind, self.text[piece.start : piece.end]
        if self._is_json is None:
            self._is_json = (
                kind == "text" and len(piece.line.blocks) == 1 and bool(_JSON.match(words))
            )
        if self._held and _leaf(self._held[-1][0]) != _leaf(piece):
            self._release()
        tie = 0 if kind == "html" else len(self._held)
        if kind in ("text", "heading"):
            tie = self._spans.read(words, tie)
        self._held.append((piece, keep, tie))
        if not self._spans.count and kind not in ("open", "fenced", "html"):
            self._release()

    def _release(self, keep_any: bool = True) -> None:
        held, self._held, self._spans = self._held, [], OpenSpans()
        fenced = [keep for piece, keep, _ in held if piece.line.kind in ("fenced", "code")]
        if fenced and not any(fenced):  # a fence goes with the last of its text
            keep_any = False
        groups, first, end = [], len(held), len(held)
        for index in reversed(range(end)):
            if (first := min(first, held[index][2])) == index:
                groups.append(held[index:end])
                end = index
        for group in reversed(groups):
            keep = keep_any and all(keep for _, keep, _ in group) and self._fits(group[0][0])
            for piece, is_passed, _ in group:
                if keep:
                    self._keep(piece)
                else:
                    self._drop(piece, is_flagged=not is_passed)

    def _fits(self, piece: Piece) -> bool:
        """Whether the piece is still what it was, without those that were dropped before it."""
        line, last = piece.line, self._last
        goes_on = last is not None and _leaf(last) == _leaf(piece)
        if self._spoiled in line.blocks:
            return False
        if not self._gap_has_drop:
            return True
        if line.kind in ("delimiter", "row", "underline", "close"):
            return goes_on
        if line.kind == "rule":
            return last is not None and last.line.kind != "rule" and len(line.blocks) == 1
        if line.kind not in ("text", "heading", "fenced") or piece.start == piece.end:
            return True
        words = self.text[piece.start : piece.end]
        was_first = piece.start == (line.content if goes_on else line.blocks[-1].end)
        return not _SAYS_NOTHING.fullmatch(words) and (was_first or is_plain(words))

    def _drop(self, piece: Piece, is_flagged: bool) -> None:
        self._has_dropped = self._gap_has_drop = True
        if is_flagged and piece.sentence:
            start = piece.sentence.start
            claims = (b for b in piece.line.blocks if b.is_claim and b.start >= start)
            self._spoiled = next(claims, self._spoiled)

    def _keep(self, piece: Piece) -> None:
        if self._gap_has_drop:
            at = self._last.end if self._last else 0
            for start, end in (*self._bridge(piece), (piece.start, piece.end)):
                if start > at:
                    self._cuts.append((at, start))
                at = max(at, end)
        self._last, self._gap_has_drop = piece, False
        if piece.sentence and not self._says_something:
            span = piece.sentence.body, piece.sentence.end
            self._says_something = not _SAYS_NOTHING.fullmatch(self.text, *span)

    def _bridge(self, piece: Piece) -> Iterator[Span]:
        """What stays of the gap before the piece."""
        text, line, last = self.text, piece.line, self._last
        if last and last.line.start == line.start and last.end > last.start:
            yield _spaces_before(text, piece.start, last.end), piece.start
            return
        opened = [block for block in line.blocks if not last or block.line > last.line.start]
        if last and last.line.start < line.start:
            yield from self._breaks(last, piece, opened)
            if not opened:
                yield line.start, line.content
        # The markers of dropped lines move to this one. Each stays in its column, since later
        # lines are indented to match.
        column = 0
        for block in opened:
            start = block.line
            if column:
                start = _spaces_before(text, block.start, start)
                if "\t" not in text[start : block.start]:
                    start = max(start, min(block.line + column, block.start))
            yield start, block.end
            column = block.end - block.line

    def _breaks(self, last: Piece, piece: Piece, opened: list[Block]) -> Iterator[Span]:
        """A line break, and a blank line if the gap had one or the next block needs one."""
        text, depth = self.text, len(piece.line.blocks) - len(opened)
        limit = opened[0].line if opened else piece.line.start
        breaks = [found.span() for found in LINE_BREAK.finditer(text, last.end, limit)]
        yield breaks[0] if text[last.end : breaks[0][0]].strip() else (last.end, breaks[0][1])
        lines = [(start, *end) for (_, start), end in zip(breaks, breaks[1:], strict=False)]
        blank = [line for line in lines if _BLANK.fullmatch(text, *line[:2])]
        needs_none = not opened or (
            opened[0].kind == "item"
            and piece.end > piece.start
            and (
                last.line.blocks[depth].kind == "item"
                or _INTERRUPTS_PARAGRAPH.match(text, opened[0].start)
            )
        )
        if blank or lines and not needs_none:
            start, *line_break = (blank or lines)[-1]
            end = start
            for block in piece.line.blocks[:depth]:
                if block.kind == "quote" and (marker := _QUOTE.match(text, end)):
                    end = marker.end()
            yield from ((start, end), (line_break[0], line_break[1]))

    def _end(self) -> None:
        has_drop = self._has_dropped or not all(keep for _, keep, _ in self._held)
        # A fence that is never closed would take in the notice that follows a drop.
        self._release(keep_any=not (has_drop and self._splitter.reader.is_left_open()))
        self.is_broken = self._has_dropped and bool(self._is_json)
        if self._has_dropped and (self.is_broken or not self._says_something):
            self._cuts = [(0, len(self.text))]
        elif self._has_dropped and self._last and self._last.end < len(self.text):
            self._cuts.append((self._last.end, len(self.text)))
        self._settle(len(self.text))

    def _settle(self, end: int) -> None:
        for cut in self._cuts:
            self.dropped.append(cut)
            self._lengths.append(self._lengths[-1] + cut[1] - cut[0])
        self._cuts, self.settled = [], max(self.settled, end)


def _leaf(piece: Piece) -> int:
    return piece.line.blocks[-1].start


def _spaces_before(text: str, at: int, limit: int) -> int:
    return limit + len(text[limit:at].rstrip())
