"""Reads the blocks of a Markdown text one line at a time, in time that is linear in its length.

markdown-it reads only whole texts. So it is given each line after a few short lines that stand in
for all the earlier ones: they open the same quotes and list items, and the same block inside them.
"""

import math
from typing import NamedTuple

import regex
from markdown_it import MarkdownIt, rules_block
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").disable(["inline", "text_join"])
# markdown-it would try tables first, and so take a fence or a heading with a "|" for a header.
_PARSER.block.ruler.before("lheading", "late_table", rules_block.table, {"alt": ["paragraph"]})

_CONTAINERS = {"blockquote_open": "quote", "list_item_open": "item"}
_LEAVES = {
    "paragraph_open",
    "heading_open",
    "table_open",
    "fence",
    "code_block",
    "html_block",
    "hr",
}
_QUOTE_MARKER = regex.compile(r"[ \t]*+(>?)[ \t]?")
_ITEM_MARKER = regex.compile(r"[ \t]*+([-+*]|[0-9]++[.)])(?:[ \t]{1,4}(?![ \t])|[ \t]?)")
_INDENT = regex.compile(r"[ \t]*+")
_HASHES = regex.compile(r"#++[ \t]*+")
_RAW_HTML = regex.compile(
    r"<(?:!--|\?|!\[CDATA\[|![A-Z]|(?i:script|pre|style|textarea)(?=[\s>]|$))"
)
# The first character that no block's syntax uses shows what kind of line this is.
_HEAD = regex.compile(r"(?:(?!```|~~~)[ \t0-9>#*_=+:.)|`~-]){0,80}+(?=[^\s0-9>#*_=+:.)|`~<\[-])")
_DIGITS = str.maketrans("3456789", "2222222")
# Deeper blocks, or a longer fence, would be slow to read again for each line.
_DEEPEST, _LONGEST = 8, 200


class _Context(NamedTuple):
    """Stands in for the lines that have been read."""

    containers: tuple[str, ...] = ()  # for each open quote and item, a line that opens it
    leaf: tuple[str, ...] = ()  # lines that open the innermost block
    tail: tuple[str, ...] = ()  # those and the last line, or that alone if it opened the block
    kind: str = "blank"  # of the last line


class Marker(NamedTuple):
    kind: str  # "quote", "item" or "leaf"
    start: int
    end: int  # past its spaces


class Shape(NamedTuple):
    """One line. Its `kind` is "blank", "text", "html" or "rule"; a "heading" or an "underline";
    a table's "delimiter" or "row"; or a fence's "open", "fenced" or "close" line.

    A table's header is "text", since only the delimiter below shows what it is.
    """

    kind: str
    continued: int  # how many of the blocks that were open go on, outermost first
    opened: tuple[Marker, ...]  # the blocks that start here. The innermost block is the "leaf"
    content: int  # where the markers and the indentation end


_GIVEN_UP = _Context(), Shape("text", 0, (Marker("leaf", 0, 0),), 0)


class BlockReader:
    """Past `most_parses` different lines it reads no more blocks, and all is prose."""

    def __init__(self, most_parses: float = math.inf) -> None:
        self._context, self._most_parses = _Context(), most_parses
        self._known: dict[tuple[_Context, str], tuple[_Context, Shape]] = {}

    def read(self, line: str) -> Shape:
        context, shape = self._step(self._head(line, 0) or line)
        if shape.kind == "text" and "|" in line:  # the next line may make it a table's header
            context, shape = self._step(line)
        self._context = context
        return shape

    def peek(self, text: str, start: int) -> Shape | None:
        """The shape of the unfinished line at `start`, if its beginning settles that."""
        head = self._head(text, start)
        return self._step(head)[1] if head else None

    def is_left_open(self) -> bool:
        """Whether a fence or raw HTML would take in a paragraph that came next."""
        return _read(self._step("")[0], "x")[1].kind != "text"

    def _head(self, text: str, start: int) -> str | None:
        """A short line of the same shape, which many lines share."""
        head = self._context.kind != "html" and _HEAD.match(text, start)
        return head[0].translate(_DIGITS) + "x" if head else None

    def _step(self, line: str) -> tuple[_Context, Shape]:
        if self._context is _GIVEN_UP[0] or len(self._known) > self._most_parses:
            return _GIVEN_UP
        if (key := (self._context, line)) not in self._known:
            self._known[key] = _read(*key)
        return self._known[key]


def is_plain(line: str) -> bool:
    """Whether the line would open a paragraph, and no other block."""
    if line[0].isalpha():
        return True
    shape = _read(_Context(), line)[1]
    return shape.kind == "text" and len(shape.opened) == 1


def _read(context: _Context, line: str) -> tuple[_Context, Shape]:
    number = len(context.containers) + len(context.tail)
    tokens = _PARSER.parse("\n".join((*context.containers, *context.tail, line, "")))
    containers: list[str] = []
    opened: list[Marker] = []
    leaf, at = None, 0
    for token, following in zip(tokens, tokens[1:] + tokens[:1], strict=True):
        if not token.map or token.map[1] <= number:
            continue
        if token.type in _LEAVES:
            leaf = token
        elif kind := _CONTAINERS.get(token.type):
            is_new = token.map[0] == number
            if is_new or kind == "quote":
                marker = (_QUOTE_MARKER if kind == "quote" else _ITEM_MARKER).match(line, at)
                at = marker.end()
            if is_new:
                opened.append(Marker(kind, marker.start(1), at))
                is_empty = not line[at:].strip(" \t")
                containers.append(f"{line[: marker.end(1)]} #" if is_empty else f"{line[:at]}#")
            elif following.type != "list_item_close":  # a blank line ends an empty item
                containers += context.containers[len(containers) : len(containers) + 1]

    start = content = _INDENT.match(line, at).end()
    is_new = not leaf or not leaf.map or leaf.map[0] == number
    kind = _kind(leaf, number) if leaf else "text" if line[content:] else "blank"
    if kind == "heading":
        content = _HASHES.match(line, start).end()
    continued = len(containers) - len(opened)
    if is_new or kind == "delimiter":
        opened.append(Marker("leaf", start, content))
        first_lines = _stand_in(leaf, line, start) if leaf else ()
        tail = (line,) if is_new else first_lines
    else:
        continued += 1
        first_lines, tail = context.leaf, (*context.leaf, line)
    if len(containers) > _DEEPEST or any(len(first) > _LONGEST for first in first_lines):
        return _GIVEN_UP
    shape = Shape(kind, continued, tuple(opened), content)
    return _Context(tuple(containers), first_lines, tail, kind), shape


def _kind(leaf: Token, number: int) -> str:
    place = number - leaf.map[0] if leaf.map else 0
    match leaf.type:
        case "fence" if place:
            return "fenced" if leaf.content.count("\n") == place else "close"
        case "heading_open":
            return "underline" if place else "heading"
        case "table_open":
            return "delimiter" if place == 1 else "row"
    return {"fence": "open", "hr": "rule", "html_block": "html"}.get(leaf.type, "text")


def _stand_in(leaf: Token, line: str, start: int) -> tuple[str, ...]:
    prefix, raw = line[:start], _RAW_HTML.match(line, start)
    return {
        "paragraph_open": (f"{prefix}x",),
        "table_open": (f"{prefix}x|", f"{prefix}-|"),
        "fence": (prefix + leaf.markup,),
        "html_block": (prefix + (raw[0] if raw else "<p>"),),
    }.get(leaf.type, ())
