"""Splits text into sentences while it is still being written.

sentencex knows the abbreviations and the punctuation. It is asked about one full stop at a time,
and sees one character past it. So a sentence is known to have ended when the next one begins, and
the result does not depend on how the text is divided into chunks.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import regex
import sentencex

_CONTEXT = 80  # characters before a full stop that sentencex sees
_STOP = r"[\p{Sentence_Terminal}…]"
_STOP_OR_NEWLINE = regex.compile(rf"{_STOP}|\n")
# Closing quotes, brackets, emphasis and footnote numbers belong to the sentence before them.
_ENDING = regex.compile(
    rf"(?P<stop>{_STOP}++)(?P<closing>(?:[\p{{Pe}}\p{{Pf}}\"'*_`]|\[\d{{0,3}}+\]?+)*+)"
    r"(?P<gap>[^\S\n]*+)(?P<next>\S|\n)"
)
_LIST_NUMBER = regex.compile(r"[#>*+_\s-]*+(?:\d{1,3}(?:\.\d{1,3})*|\p{Latin}|[ivx]{2,4})\.")
_SPACES = regex.compile(r"[^\S\n]*")
_FENCE = regex.compile(r"(`{3,})[^`]*|(~{3,}).*")
_MAY_BECOME_FENCE = regex.compile(r"```|~~~|`{1,2}\Z|~{1,2}\Z")
_WORD = regex.compile(r"[\p{L}\p{N}]")
_WRAPPED_LINE = regex.compile(r"(?<=[\p{L}\p{N},;]\r? ?)\n(?=[^\S\n]*\p{Ll})")


class Sentence(NamedTuple):
    start: int
    end: int
    before: int  # where the spaces before it start
    after: int  # where the spaces after it end, past the line break if one follows them
    kind: Literal["prose", "heading", "item", "row", "code"] = "prose"
    lead: tuple[int, int] | None = None  # a list item's lead-in, or a table row's header


class Splitter:
    """A line break always ends a sentence. Fenced code, and lines with no word, hold none."""

    def __init__(self) -> None:
        self.text = ""
        self.settled = 0  # every sentence that starts before this has been returned
        self._searched = 0  # the current sentence does not end before this
        self._open_fence = ""

    def feed(self, text: str) -> list[Sentence]:
        """The sentences that are complete with this text."""
        self.text += text
        return list(self._complete_sentences(self.text))

    def finish(self) -> list[Sentence]:
        last, size = list(self._complete_sentences(self.text + "\n")), len(self.text)
        self.settled = size
        return [sentence._replace(after=min(sentence.after, size)) for sentence in last]

    def _complete_sentences(self, text: str) -> Iterator[Sentence]:
        while (start := _SPACES.match(text, self.settled).end()) < len(text):
            begins_line = not self.settled or text[self.settled - 1] == "\n"
            if begins_line and (self._open_fence or _MAY_BECOME_FENCE.match(text, start)):
                if (line_end := text.find("\n", start)) < 0:
                    return
                if self._is_code(text[start:line_end].rstrip()):
                    self.settled = line_end + 1
                    continue
            if (end := self._end_of_sentence(text, start)) is None:
                return
            after = _SPACES.match(text, end).end()
            ends_line = text[after] == "\n"
            sentence = Sentence(start, end, self.settled, after + ends_line)
            self.settled = sentence.after if ends_line else end
            if _WORD.search(text, start, end):
                yield sentence

    def _is_code(self, line: str) -> bool:
        """Notes the fence that the line opens or closes."""
        if self._open_fence:
            if line.startswith(self._open_fence) and not line.strip(line[0]):
                self._open_fence = ""
            return True
        if fence := _FENCE.fullmatch(line):
            self._open_fence = fence[1] or fence[2]
        return bool(fence)

    def _end_of_sentence(self, text: str, start: int) -> int | None:
        """None until the text shows where it is."""
        while found := _STOP_OR_NEWLINE.search(text, max(start, self._searched)):
            self._searched = found.start()
            if found[0] == "\n":
                return start + len(text[start : found.start()].rstrip())
            if not (ending := _ENDING.match(text, found.start())):
                return None
            if _ends_sentence(text, start, ending):
                return ending.end("closing")
            self._searched = ending.start("next")
        self._searched = len(text)
        return None


def _ends_sentence(text: str, start: int, ending: regex.Match) -> bool:
    following, stop = ending["next"], ending.end("stop")
    if following == "\n" or _LIST_NUMBER.fullmatch(text, start, stop):
        return False
    if ending["stop"].isascii() and not ending["gap"] and following.isascii():
        return False  # inside a number, an address or a file's name
    if regex.match(r"[\p{Terminal_Punctuation}\p{Pe}]", following):
        return False
    if following.islower() and (ending["closing"] or ending["stop"] != "."):
        return False  # "Why?" she asked
    if not following.isalnum():  # a quote or Markdown may open the next sentence
        following = "A"
    seen = text[max(start, stop - _CONTEXT) : stop].replace("*", "") + ending["gap"][:1] + following
    *earlier, last = sentencex.segment("en", seen.encode(errors="replace").decode())
    return bool(earlier) and len(last.strip()) == 1


def split(text: str) -> list[Sentence]:
    splitter = Splitter()
    return splitter.feed(text) + splitter.finish()


def split_document(text: str) -> list[Sentence]:
    """The same for a passage. Its lines may be wrapped, and its code can be cited."""
    unwrapped = _WRAPPED_LINE.sub(" ", text)
    return split(unwrapped.replace("```", "   ").replace("~~~", "   "))
