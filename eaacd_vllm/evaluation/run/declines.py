"""Telling a reply that declines to answer from one that answers. Light to import."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

# docs/bots.md lists these.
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
