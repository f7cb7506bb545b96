"""A text's words as comparable terms, in any language, and how many of them a prompt lacks."""

import math
import unicodedata
from collections.abc import Set
from typing import Literal

import regex

TextFeature = Literal["new_word_share", "log_new_words", "has_new_number", "log_words"]

_STEM = 6  # letters
_SPACELESS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_TOKEN = regex.compile(
    rf"(?V1)([[{_SPACELESS}]&&[\p{{L}}\p{{M}}]]+)|(\d+(?:[.,]\d+)*)"
    rf"|([[\p{{L}}\p{{M}}]--[{_SPACELESS}]]+)"
)
_ENDING = regex.compile(r"(?<=...)(?:ing|ed|es|s|e)$")
_LIST_NUMBER = regex.compile(r"^[#>*+_\s-]*+\d{1,3}[.)]\s")


def terms(text: str) -> set[str]:
    """Words lose their endings. A script without spaces gives its pairs of characters."""
    found = set()
    normalised = unicodedata.normalize("NFKC", text).casefold()
    for run, number, word in set(_TOKEN.findall(normalised)):
        if run:
            found |= {run[at : at + 2] for at in range(max(1, len(run) - 1))}
        else:
            found.add(number.replace(",", "") or _ENDING.sub("", word)[:_STEM])
    return found


def sentence_terms(sentence: str) -> set[str]:
    """Without the number that it has in a list, which claims nothing."""
    return terms(_LIST_NUMBER.sub("", sentence))


def text_features(own: Set[str], prompt: Set[str]) -> dict[TextFeature, float]:
    """Of a sentence with the terms `own`."""
    new = own - prompt
    return {
        "new_word_share": len(new) / max(1, len(own)),
        "log_new_words": math.log1p(len(new)),
        "has_new_number": float(any(term[0].isdigit() for term in new)),
        "log_words": math.log1p(len(own)),
    }
