"""Divides the sources into excerpts that can be quoted, and finds those that bear on a claim."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import regex

from eaacd_vllm.observers.grounding.checker.claims import Claim, cut, plain, row_with_header
from eaacd_vllm.observers.grounding.sentences import split_document
from eaacd_vllm.observers.grounding.words import terms

MAX_QUOTE = 400  # code points

_CANDIDATES = 24
_SECOND_QUOTE_ADDS = 0.15  # of the claim's weight, or it is not quoted
_REPEAT_WEIGHT = 0.25  # of a term that the evidence already has
_CONTEXT_WEIGHT = 0.4  # of a term that only the claim's context has
_SHORT_WORD_WEIGHT = 0.4  # a source of a few sentences cannot show that "the" is common
_LONGEST_LEAD = 100
_OPENS_JSON = regex.compile(r"""\s*+(?:\[\s*+)*+\{\s*+["']""")
_STRING = r""""(?:[^"\\]++|\\.)*+"?+|(?<!\w)'(?:[^'\\]++|\\.)*+'?+"""
_STRING_OR_NESTING = regex.compile(
    rf"(?s)(?:(?P<key>{_STRING})\s*+:\s*+)?(?P<open>\{{|\[(?=\s*+[\[{{]))"
    rf"|(?P<close>\}}|(?<=[\]}}]\s*)\])|{_STRING}"
)
_ESCAPES = regex.compile(r"""(?:\\u[0-9a-fA-F]{4}|\\["\\/nrt])++""")
_JSON_MARKS = regex.compile(r"""["\[\]{}]|(?<!\w)'|'(?!\w)""")


class Quote(NamedTuple):
    source: int  # its place among the sources
    start: int
    end: int


class _Excerpt(NamedTuple):
    quote: Quote
    lead: str  # the heading, lead-in or JSON keys above it
    text: str  # as the model reads it


class Evidence(NamedTuple):
    text: str  # all that bears on the claim, in the sources' order
    quotes: list[Quote]  # the best match, and perhaps one for the words that it lacks
    quoted: str


class Index:
    """Building it takes time in step with the sources. A search reads only its terms' lists."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._excerpts = [
            excerpt
            for place, text in enumerate(sources)
            for excerpt in (_of_json if _OPENS_JSON.match(text) else _of_prose)(place, text)
        ]
        self._terms = [terms(f"{each.lead} {each.text}") for each in self._excerpts]
        holders = defaultdict(list)
        for place, held in enumerate(self._terms):
            for term in held:
                holders[term].append(place)
        self._holders = {term: np.array(places, np.int32) for term, places in holders.items()}
        self._norms = np.array([(20 + len(held)) ** 0.5 for held in self._terms])

    def find(self, claim: Claim, tokens: int, count: Callable[[str], int]) -> Evidence:
        """Evidence of about so many `tokens`. `count` gives a text's."""
        own = terms(claim.text)
        wanted = {term: self._weight(term) for term in sorted(own | terms(claim.context))}
        wanted |= {term: wanted[term] * _CONTEXT_WEIGHT for term in wanted.keys() - own}
        matches, quoted = self._matches(wanted)
        # Room that the matches leave goes to their neighbours, and then to the sources' start.
        near = [place + step for step in (-1, 1, -2, 2) for place in matches[:2]]
        chosen: list[int] = []
        for place in dict.fromkeys([*matches[:3], *near[:2], *matches, *near, *range(_CANDIDATES)]):
            if 0 <= place < len(self._excerpts):
                size = count(self._text([place], after=chosen))
                if size <= tokens or not chosen:
                    chosen.append(place)
                    tokens -= size
        quotes = [self._excerpts[place].quote for place in quoted]
        return Evidence(self._text(chosen), quotes, self._text(quoted))

    def _matches(self, wanted: dict[str, float]) -> tuple[list[int], list[int]]:
        """Excerpts by what each adds to those before it, and the one or two to quote."""
        scores = np.zeros(len(self._excerpts))
        for term, weight in wanted.items():
            if term in self._holders:
                scores[self._holders[term]] += weight
        sharing = np.flatnonzero(scores)
        best = np.argsort(-scores[sharing] / self._norms[sharing], kind="stable")[:_CANDIDATES]
        shared = {int(n): sorted(self._terms[n] & wanted.keys()) for n in sharing[best]}
        ranked: list[int] = []
        left, quoted = dict(wanted), []
        while shared:
            place = max(
                shared, key=lambda n: sum(map(left.__getitem__, shared[n])) / self._norms[n]
            )
            new = [term for term in shared.pop(place) if left[term] == wanted[term]]
            adds = sum(map(wanted.__getitem__, new)) / sum(wanted.values())
            if not ranked or (len(ranked) == 1 and adds >= _SECOND_QUOTE_ADDS):
                quoted.append(place)
            ranked.append(place)
            left |= {term: wanted[term] * _REPEAT_WEIGHT for term in new}
        return ranked, quoted

    def _text(self, places: list[int], after: Sequence[int] = ()) -> str:
        """A lead is written once, before the first excerpt under it."""
        words: list[str] = []
        lead = self._excerpts[after[0]].lead if after else ""
        for excerpt in (self._excerpts[place] for place in sorted(places)):
            words += [excerpt.lead] * (excerpt.lead not in (lead, "", *words[-1:]))
            words.append(excerpt.text)
            lead = excerpt.lead
        return " ".join(words)

    def _weight(self, term: str) -> float:
        holders = len(self._holders.get(term, ()))
        rarity = 1 + math.log((1 + len(self._excerpts)) / (1 + max(1, holders)))
        is_short_word = len(term) < 4 and term.isascii() and term.isalpha()
        return rarity * (_SHORT_WORD_WEIGHT if is_short_word else 1)


def _of_prose(source: int, text: str) -> Iterator[_Excerpt]:
    heading = ""
    for sentence in split_document(text):
        first, last = sentence.lead or (0, 0)
        above = text[first : min(last, first + MAX_QUOTE)]
        for start, end in cut(text, sentence.start, sentence.end, MAX_QUOTE):
            if sentence.kind == "row":
                header = above if start == sentence.start else ""
                lead, read = heading, row_with_header(text[start:end], header)
            else:
                lead, read = _ended(plain(above)) or heading, _ended(plain(text[start:end]))
            if sentence.kind == "heading":
                lead = ""
                heading = read[:_LONGEST_LEAD]
            yield _Excerpt(Quote(source, start, end), lead[:_LONGEST_LEAD], read)


def _of_json(source: int, text: str) -> Iterator[_Excerpt]:
    """An object's plain fields make one excerpt, under the keys of the objects around it."""
    keys: list[str] = []
    after = 0
    marks = (m for m in _STRING_OR_NESTING.finditer(text) if m["open"] or m["close"])
    for mark in (*marks, None):
        run = text[after : mark.start() if mark else len(text)]
        lead = " ".join(filter(None, keys[-3:]))[-_LONGEST_LEAD:]
        spans = [(len(run) - len(run.lstrip(", \t\r\n")), len(run.rstrip(", \t\r\n")))]
        if len(run) > MAX_QUOTE:  # such as an article that a search tool returned
            spans = [(each.start, each.end) for each in split_document(run.replace("\\n", " \n"))]
        for start, end in (part for span in spans for part in cut(run, *span, MAX_QUOTE)):
            if read := _ended(_unquoted(run[start:end]).rstrip(",")):
                yield _Excerpt(Quote(source, after + start, after + end), lead and f"{lead}:", read)
        if mark:
            after = mark.end()
            if mark["open"]:
                keys.append(_unquoted((mark["key"] or "")[:_LONGEST_LEAD]))
            elif keys:
                keys.pop()


def _unquoted(fields: str) -> str:
    fields = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), fields)
    return plain(_JSON_MARKS.sub("", fields).replace("_", " "))


def _ended(text: str) -> str:
    """A line with no full stop would run into the next excerpt."""
    return f"{text}." if text[-1:].isalnum() else text
