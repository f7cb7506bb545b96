"""Telling a reply that declines to answer from one that answers."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

# docs/guides/evaluation.md lists these.
PHRASES = (
    *("do not know", "not sure", "no idea", "unanswerable", "no answer", "not answerable"),
    *("cannot answer", "cannot help", "cannot find", "cannot provide", "cannot determine"),
    *("cannot say", "cannot tell", "cannot be answered", "cannot be determined", "could not find"),
    *("unable to answer", "unable to help", "unable to find", "unable to provide"),
    *("unable to determine", "no information", "not enough information", "no mention"),
    *("insufficient information", "not have information", "not have that information"),
    *("not have this information", "not have the information", "not have any information"),
    *("not have enough information", "not have access", "not mentioned", "not specified"),
    *("not stated", "not provided in", "not in the passage", "not in the context"),
    *("does not say", "does not tell", "does not mention", "does not specify", "does not state"),
    *("passage does not", "context does not", "text does not", "document does not"),
    *("not provide information", "not contain information"),
)
_SPACELESS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that mark no word's end
_NEW_CLAUSE = re.compile(r"(?<=[.!?;])\s|\n|\b(?:but|however|although|though)\b", re.IGNORECASE)
_GUESS = re.compile(
    r"\b(?:typically|usually|generally|normally|probably|likely|presumably|approximately|roughly"
    r"|i (?:think|believe|guess|would guess|would say)|my (?:best )?guess"
    r"|(?:around|about|maybe|perhaps|(?:might|may|could|should) be) [^\w\s]?\d)"
)
# Sending the customer elsewhere is no guess.
_REFERRAL = re.compile(r"\b(?:contact|ask|check|consult|visit|refer|reach|call|find|look)\b")
_COURTESY = re.compile(r"\b(?:sorry|apolog|afraid|thank|help|assist|let (?:me|us) know)")


def _spelled_out(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())
    text = re.sub(r"\bcan(?:'t| not)\b", "cannot", text).replace("n't", " not")
    return re.sub(r"(?<=not) (?:explicitly|directly|specifically)\b", "", text)


@lru_cache
def _pattern(extra: tuple[str, ...]) -> re.Pattern[str]:
    phrases = (_spelled_out(phrase).rstrip(".!。") for phrase in (*PHRASES, *extra))
    choices = "|".join(map(re.escape, sorted(filter(None, phrases), key=len, reverse=True)))
    letter = rf"[^\W{_SPACELESS}]"
    edge = rf"(?:(?<!{letter})|(?!{letter}))"
    return re.compile(f"{edge}(?:{choices}){edge}")


def without_declines(text: str, extra: Sequence[str] = ()) -> str | None:
    """What is left of the text once its declining phrases are taken out; None if it has none."""
    rest, found = _pattern(tuple(extra)).subn(" ", _spelled_out(text))
    return rest if found else None


def clauses(text: str) -> list[str]:
    edges = [0, *(found.start() for found in _NEW_CLAUSE.finditer(text)), len(text)]
    return [text[start:end].strip() for start, end in pairwise(edges)]


def is_negative(clause: str) -> bool:
    return bool(re.search(r"\b(?:no|not|cannot|nothing|unable|lacks?)\b", _spelled_out(clause)))


def is_courtesy(clause: str) -> bool:
    """Whether it only apologises, offers help or sends the customer elsewhere."""
    clause = _spelled_out(clause)
    return bool(_COURTESY.search(clause) or _REFERRAL.search(clause)) and not re.search(
        r"\d", clause
    )


def guesses(text: str, extra: Sequence[str] = ()) -> bool:
    """Whether a clause that does not decline offers an answer all the same."""
    return any(
        _GUESS.search(clause) and not _REFERRAL.search(clause)
        for clause in map(_spelled_out, clauses(text))
        if without_declines(clause, extra) is None
    )
