"""Reads the tags that mark passages in a text, such as <doc id="returns">...</doc>."""

import html
import json
import re
from typing import NamedTuple

MAX_ATTRIBUTES = 4096  # characters, in one tag

# A tool may write its result as JSON, and some JSON writers escape <, > and /.
_TAG = r"(?:<|\\u003[cC])(\\?/)?%s((?:\s|\\[nt])(?:(?!\\u003[cCeE])[^<>]){0,%d})?(?:>|\\u003[eE])"
_ATTRIBUTE = re.compile(r"""([\w:.-]++)\s*+=\s*+(?:"([^"]*)"|'([^']*)'|([^\s"']+))|[\w:.-]++""")
JSON_ESCAPE = (
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)


class Tagged(NamedTuple):
    outer: tuple[int, int]  # with the tags
    inner: tuple[int, int]
    attributes: str  # as written


class Tags(NamedTuple):
    pairs: list[Tagged]  # the outermost, in order
    has_unopened: bool
    has_unclosed: bool


def find_tags(text: str, name: str) -> Tags:
    """A tag that is never closed is only text, since instructions often mention one. A closing
    tag too many shows that the passage before it holds one, so that passage ends there."""
    opened: list[re.Match[str]] = []
    pairs: list[tuple[re.Match[str], re.Match[str]]] = []
    has_unopened = False
    for tag in re.finditer(_TAG % (re.escape(name), MAX_ATTRIBUTES), text, re.ASCII):
        if not tag[1]:
            opened += [] if (tag[2] or "").endswith("/") else [tag]
        elif opened:
            opening = opened.pop()
            while pairs and pairs[-1][0].start() > opening.start():
                pairs.pop()
            pairs.append((opening, tag))
        else:
            has_unopened = True
            pairs[-1:] = [(opening, tag) for opening, _ in pairs[-1:]]
    tagged = [Tagged((a.start(), z.end()), (a.end(), z.start()), a[2] or "") for a, z in pairs]
    return Tags(tagged, has_unopened, bool(opened))


def names_in(attributes: str) -> dict[str, str]:
    """The `id`, `title` and `url` among a tag's attributes."""
    for _ in range(2):  # a chat template may write a tool's JSON as JSON again
        attributes = re.sub(JSON_ESCAPE, lambda escape: json.loads(f'"{escape[0]}"'), attributes)
    found = _ATTRIBUTE.findall(attributes.encode(errors="replace").decode())
    values = {name.lower(): html.unescape("".join(value)) for name, *value in found}
    return {name: values[name] for name in ("id", "title", "url") if name in values}
