"""Splits Markdown into sentences while it is still being written.

All of the text but Markdown's syntax lies in some sentence. A line break always ends one, and the
result does not depend on how the text is divided into chunks.
"""

from typing import Literal, NamedTuple

import regex

from eaacd_vllm.observers.grounding.markdown import BlockReader, Shape
from eaacd_vllm.observers.grounding.stops import find_end

LINE_BREAK = regex.compile(r"\r\n?|\n")
_FENCE = regex.compile(r"(`++|~++)[ \t]*+")
_LABEL = regex.compile(r"[A-Za-z][A-Za-z0-9+#._-]{0,19}[ \t]*|")
_TEXT_LABEL = regex.compile(
    r"(?i)\W*(?:te?xt|plain(?:text|txt)?|markdown|md|mdx|mkd|gfm|commonmark|prose)(?![a-z])"
)
_NUMBER = regex.compile(r"[0-9]+")
_LEADS_IN = regex.compile(r"(?r)(?<![\p{Sentence_Terminal}*_])[*_]*+\Z")
_WRAPPED_LINE = regex.compile(
    r"(?m)^(?![ \t]*+#)[^|\n]*+(?<=[\p{L}\p{N},;] ?(\r?))\n(?=[ \t]*+\p{Ll}[^|\n]*+$)"
)


class Sentence(NamedTuple):
    start: int  # an item's or a heading's first sentence starts with the marker
    end: int
    kind: Literal["prose", "heading", "item", "row", "code"]
    lead: tuple[int, int] | None  # a list item's lead-in, or a table row's header
    body: int  # where it starts without that marker
    has_figure: bool = False  # the marker is a number that counts no items, so it is judged too


class Block(NamedTuple):
    """A quote, a list item or the leaf inside them, by the marker that opens it."""

    kind: str
    line: int  # where its first line starts
    start: int
    end: int  # a paragraph's marker is empty
    lead: tuple[int, int] | None = None
    is_claim: bool = False  # an item's number does not count items, as in "1973. It opened then."


class Line(NamedTuple):
    kind: str  # as in `Shape`, or "header" or "code"
    start: int
    content: int
    blocks: tuple[Block, ...]  # those that hold it, outermost first


class Piece(NamedTuple):
    """A sentence without its line's markers, or syntax such as a table's delimiter."""

    start: int
    end: int
    line: Line
    sentence: Sentence | None


class Splitter:
    def __init__(self, reader: BlockReader | None = None) -> None:
        self.text = ""
        self.pieces: list[Piece] = []  # of the last call
        self.reader = reader or BlockReader()
        self._blocks: tuple[Block, ...] = ()
        self._line: Line | None = None  # the current line, once its kind is known
        self._line_start = self._line_end = 0  # the line does not end before `_line_end`
        self._start = self._searched = 0  # the same for the current sentence
        self._held: list[tuple[Line, int]] = []  # an open fence, or a line that may be a header
        self._leads: dict[int, tuple[int, int] | None] = {}  # by depth
        self._items = 0

    def feed(self, text: str) -> list[Sentence]:
        """The sentences that are complete with this text."""
        so_far, self.text = self.text, ""  # with one reference, CPython appends in place
        so_far += text
        self.text = so_far
        return self._read(is_last=False)

    def finish(self) -> list[Sentence]:
        return self._read(is_last=True)

    def _read(self, is_last: bool) -> list[Sentence]:
        text, self.pieces = self.text, []
        while (start := self._line_start) < len(text):
            found = LINE_BREAK.search(text, self._line_end)
            end = self._line_end = found.start() if found else len(text)
            if not is_last and (not found or text[end : end + 2] == "\r"):
                if not self._line and (shape := self.reader.peek(text, start)):
                    self._line = self._begin_line(shape)
                if self._line and self._line.kind in ("text", "heading"):
                    self._split(self._line, end, is_whole=False, past_bars=False)
                break
            shape = self.reader.read(text[start:end])
            self._end_line(self._line or self._begin_line(shape), end)
            self._line_start = self._line_end = found.end() if found else end
            self._line = None
        if is_last:
            self._release()
        return [piece.sentence for piece in self.pieces if piece.sentence]

    def _begin_line(self, shape: Shape) -> Line:
        start, blocks = self._line_start, self._blocks[: shape.continued]
        if shape.kind == "delimiter":
            header, end = self._held.pop()
            blocks += (Block("leaf", header.start, header.content, header.content),)
            self._add(header._replace(kind="header", blocks=blocks), self._start, end)
            blocks = (*blocks[:-1], blocks[-1]._replace(lead=self._last_span()))
        else:
            if shape.kind not in ("fenced", "close"):
                self._release()
            for marker in shape.opened:
                block = Block(marker.kind, start, start + marker.start, start + marker.end)
                blocks += (self._item(block, len(blocks)) if marker.kind == "item" else block,)
        self._blocks = blocks
        return Line(shape.kind, start, start + shape.content, blocks)

    def _item(self, block: Block, depth: int) -> Block:
        self._items += 1
        self._leads = {at: lead for at, lead in self._leads.items() if at <= depth}
        number = _NUMBER.match(self.text, block.start)
        is_claim = bool(number) and int(number[0]) > self._items
        lead = self._leads[max(self._leads)] if self._leads else None
        return block._replace(lead=lead, is_claim=is_claim)

    def _last_span(self) -> tuple[int, int] | None:
        sentence = self.pieces[-1].sentence if self.pieces else None
        return sentence and (sentence.start, sentence.end)

    def _end_line(self, line: Line, end: int) -> None:
        if line.kind in ("open", "fenced", "close"):
            self._held.append((line, end))
            if line.kind == "close":
                self._close_fence()
        elif line.kind == "text" and self.text.find("|", line.start, end) >= 0:
            self._split(line, end, is_whole=True, past_bars=False)
            self._held.append((line, end))
        else:
            self._take(line, end)

    def _close_fence(self) -> None:
        (first, info_end), (second, _), (_, end) = self._held[0], self._held[1], self._held[-1]
        info = _FENCE.match(self.text, first.content).end()
        if _TEXT_LABEL.match(self.text, info, info_end):
            self._release()
        elif _LABEL.fullmatch(self.text, info, info_end):
            self._add(first._replace(kind="code"), first.content, end)
        else:
            self._take(first, info_end)
            self._add(second._replace(kind="code"), second.content, end)
        self._held = []

    def _release(self) -> None:
        """The held lines have turned out to be neither code nor a header."""
        for line, end in self._held:
            self._take(line, end)
        self._held = []

    def _take(self, line: Line, end: int) -> None:
        """Makes pieces of the rest of a whole line."""
        text, start = self.text, line.content
        if line.kind in ("text", "heading", "html", "fenced", "row") and text[start:end].strip():
            if line.kind != "row":
                self._split(line, end, is_whole=True, past_bars=True)
            self._add(line, max(self._start, start), end)
            return
        if number := _NUMBER.search(text, line.start, start):  # "77." may be a whole answer
            span = number.start(), number.start() + len(text[number.start() : start].rstrip())
            self.pieces.append(Piece(start, start, line, Sentence(*span, "item", None, span[0])))
        if line.kind == "open":
            fence = _FENCE.match(text, start)
            is_label = _LABEL.fullmatch(text, fence.end(), end)
            self.pieces.append(Piece(start, end if is_label else fence.end(1), line, None))
            if not is_label:
                self._add(line._replace(kind="fenced"), fence.end(), end)
        elif line.kind in ("delimiter", "underline", "rule", "close"):
            self.pieces.append(Piece(start, end, line, None))

    def _split(self, line: Line, limit: int, is_whole: bool, past_bars: bool) -> None:
        """Adds each sentence that ends before the line does."""
        self._start = max(self._start, line.content)
        # A line like "```a. B```" stays whole, since its first half alone would open a fence.
        while not self.text.startswith("```", line.content):
            at = max(self._searched, self._start)
            end, self._searched = find_end(self.text, self._start, at, limit, is_whole, past_bars)
            if end is None:
                return
            self._add(line, self._start, end)
            self._start = self._searched

    def _add(self, line: Line, start: int, end: int) -> None:
        start = max(start, line.content)
        words = self.text[start:end].rstrip()
        if not words:
            return
        end = start + len(words)
        first = body = end - len(words.lstrip())
        items = [block for block in line.blocks if block.kind == "item"]
        if start == line.content:
            markers = (b.start for b in line.blocks if b.kind != "quote" and b.line == line.start)
            first = next((marker for marker in markers if marker < start), body)
        if line.kind in ("row", "header"):
            sentence = Sentence(first, end, "row", line.blocks[-1].lead, body)
        elif line.kind in ("code", "heading"):
            sentence = Sentence(
                first, end, "code" if line.kind == "code" else "heading", None, body
            )
        else:
            kind: Literal["item", "prose"] = "item" if items else "prose"
            has_figure = any(item.is_claim and item.start >= first for item in items)
            sentence = Sentence(
                first, end, kind, items[-1].lead if items else None, body, has_figure
            )
        leads_in = sentence.kind not in ("row", "code") and _LEADS_IN.match(words[-8:])
        self._leads = {at: lead for at, lead in self._leads.items() if at < len(line.blocks)}
        self._leads[len(line.blocks) - 1] = (first, end) if leads_in else None
        self.pieces.append(Piece(start, end, line, sentence))


def split(text: str) -> list[Sentence]:
    splitter = Splitter()
    return splitter.feed(text) + splitter.finish()


def split_document(text: str) -> list[Sentence]:
    """The same for a source. Its lines may be wrapped, and its code can be cited."""
    unwrapped = _WRAPPED_LINE.sub(lambda line: line[0].rstrip().ljust(len(line[0])), text)
    splitter = Splitter(BlockReader(most_parses=50 + len(text) // 100))
    return splitter.feed(unwrapped.replace("```", "   ").replace("~~~", "   ")) + splitter.finish()
