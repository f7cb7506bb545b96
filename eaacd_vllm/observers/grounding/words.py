"""A text's words as comparable terms, in any language."""

import unicodedata

import regex

_STEM = 6  # letters
_SPACELESS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_TOKEN = regex.compile(
    rf"(?V1)([[{_SPACELESS}]&&[\p{{L}}\p{{M}}]]+)|(\d+(?:[.,]\d+)*)"
    rf"|([[\p{{L}}\p{{M}}]--[{_SPACELESS}]]+)"
)
_ENDING = regex.compile(r"(?<=...)(?:ing|ed|es|s|e)$")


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
