"""Finds the sentences of the passages that best match a sentence's words, by TF-IDF."""

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from eaacd_vllm.observers.grounding.sentences import split_document
from eaacd_vllm.observers.grounding.words import terms

# Shares of the citing sentence's total weight.
_FIRST_COVERS = 0.25
_SECOND_ADDS = 0.2
_SHORT_WORD_WEIGHT = 0.4  # a passage of a few sentences cannot show that "the" is common


class Citation(NamedTuple):
    passage: int  # its place among those of the index
    start: int
    end: int


class CitationIndex:
    """Building it takes time in step with the passages. A search reads only its terms' lists."""

    def __init__(self, passages: Sequence[str]) -> None:
        self._sentences: list[Citation] = []
        self._terms: list[set[str]] = []
        holders = defaultdict(list)
        for place, text in enumerate(passages):
            for start, end, *_ in split_document(text):
                self._terms.append(terms(text[start:end]))
                for term in self._terms[-1]:
                    holders[term].append(len(self._sentences))
                self._sentences.append(Citation(place, start, end))
        self._holders = {term: np.array(places, np.int32) for term, places in holders.items()}
        self._norms = np.full(len(self._sentences), 1e-9)
        for term, places in self._holders.items():
            self._norms[places] += self._weight(term) ** 2
        self._norms **= 0.5

    def cite(self, wanted: Set[str]) -> list[Citation]:
        """The best match for a sentence with these terms, then one for the terms that it lacks."""
        total = sum(map(self._weight, sorted(wanted)))
        found = []
        for least in (_FIRST_COVERS, _SECOND_ADDS):
            if not (known := sorted(term for term in wanted if term in self._holders)):
                break
            scores = np.zeros(len(self._sentences))
            for term in known:
                scores[self._holders[term]] += self._weight(term) ** 2
            best = int((scores / self._norms).argmax())
            shared = [term for term in known if term in self._terms[best]]
            if sum(map(self._weight, shared)) < least * total:
                break
            found.append(self._sentences[best])
            wanted = wanted - self._terms[best]
        return found

    def _weight(self, term: str) -> float:
        holders = len(self._holders.get(term, ()))
        rarity = 1 + math.log((1 + len(self._sentences)) / (1 + max(1, holders)))
        is_short_word = len(term) < 4 and term.isascii() and term.isalpha()
        return rarity * (_SHORT_WORD_WEIGHT if is_short_word else 1)
