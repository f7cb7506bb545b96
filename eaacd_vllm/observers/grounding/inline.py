"""Finds emphasis, links, inline code, tags and brackets that span several sentences."""

from collections import defaultdict

import regex

_DELIMITER = regex.compile(
    r"\\.|(?P<ticks>`++)(?:[^`]{1,200}+(?P=ticks)(?!`))?"
    r"|\*++|_++|~~++|<!--|-->|</?(?P<tag>[A-Za-z]\w*+)|[\[\](){}]"
)
_OPENER = {"]": "[", ")": "(", "}": "{", "-->": "<!--"}


class OpenSpans:
    """Reads one block's sentences in turn. When in doubt it pairs two delimiters."""

    def __init__(self) -> None:
        self._opened_in: defaultdict[str, list[int]] = defaultdict(list)
        self.count = 0

    def read(self, sentence: str, index: int) -> int:
        """The index of the earliest sentence that opened a span which this one closes."""
        earliest = index
        for found in _DELIMITER.finditer(sentence):
            key, times, may_open, may_close = _meaning(found)
            opened_in = self._opened_in[key]
            closed = min(times, len(opened_in)) if may_close else 0
            for _ in range(closed):
                earliest = min(earliest, opened_in.pop())
            opened = times - closed if may_open else 0
            opened_in += [index] * opened
            self.count += opened - closed
        return earliest


def _meaning(found: regex.Match) -> tuple[str, int, bool, bool]:
    """The kind of span, how many of them, and whether the delimiter may open and close them."""
    text = found[0]
    if text[0] == "\\" or found["ticks"]:  # an escape, or code that is closed, opens nothing
        return text, int(text == found["ticks"]), True, True
    if tag := found["tag"]:
        return tag.lower(), 1, text[1] != "/", text[1] == "/"
    if text[0] not in "*_~":
        return _OPENER.get(text, text), 1, text not in _OPENER, text in _OPENER
    before = found.string[max(found.start() - 1, 0) : found.start()] or " "
    after = found.string[found.end() : found.end() + 1] or " "
    may_open = not after.isspace() and (after.isalnum() or not before.isalnum())
    may_close = not before.isspace() and (before.isalnum() or not after.isalnum())
    is_in_word = text[0] == "_" and before.isalnum() and after.isalnum()
    return text[0], 0 if is_in_word else len(text), may_open, may_close
