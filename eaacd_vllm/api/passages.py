"""Finds the tokens of a rendered prompt that a request marks as its passage.

The search runs over the bytes that the tokens stand for, so a character may span several tokens,
and the tokens need not be the ones that the tokenizer would choose for their text.
"""

import json
import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eaacd_vllm.errors import UserError

Span = tuple[int, int]

# Together these keep the search linear in the prompt, whatever a request lists.
MAX_PASSAGES = 1024
MAX_COPIES = 8  # the passages' total length, over the prompt's
MAX_NESTED = 8  # passages that can end at one place

BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def mark(
    tokens: Sequence[int],
    tokenizer: Any,
    *,
    passage: str | Sequence[str] | None,
    tag: str | None,
    spans: Sequence[int] | None,
) -> list[Span]:
    """The sorted, merged [start, end) token spans that the one given way marks."""
    if spans is not None:
        return _merged(_checked(spans, len(tokens)))
    if passage is None and tag is None:
        return []
    if tokenizer is None:
        raise UserError(
            "passage and passage_tag need a tokenizer, and this server has none; "
            "use passage_tokens."
        )
    speller = Speller(tokenizer)
    pieces = speller.pieces(tokens)
    text, ends = b"".join(pieces), list(accumulate(map(len, pieces)))
    if passage is not None:
        found = _occurrences([passage] if isinstance(passage, str) else passage, text, speller)
    else:
        found = _tagged(str(tag), text, speller)
    return _merged((bisect_right(ends, start), bisect_left(ends, end) + 1) for start, end in found)


class Speller:
    """The bytes behind the tokens of a byte-level or a SentencePiece vocabulary.

    A tokenizer's own decoding gives whole characters only, and streaming it takes quadratic time
    over a run of broken ones.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        sample = tokenizer.convert_ids_to_tokens(tokenizer.encode("a b", add_special_tokens=False))
        self.byte_level = "Ġ" in str(sample)

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        last = self.tokenizer.max_token_id  # a model may have more ids than its tokenizer
        known = [token for token in set(tokens) if 0 <= token <= last]
        names = self.tokenizer.convert_ids_to_tokens(known, skip_special_tokens=False)
        spelled = dict(zip(known, map(self._bytes, names), strict=True))
        return [spelled.get(token, b"") for token in tokens]

    def normalised(self, text: str) -> bytes:
        """`text` as a prompt's tokens would spell it, less the space that SentencePiece adds."""
        if any("\ud800" <= character <= "\udfff" for character in set(text)):
            raise UserError(f"{reprlib.repr(text)} holds half a character (a lone surrogate).")
        return b"".join(self.pieces(self.tokenizer.encode(text, add_special_tokens=False))).strip()

    def _bytes(self, name: str | bytes | None) -> bytes:
        if not isinstance(name, str):
            return name or b""
        if self.byte_level:  # an added token may be stored as plain text
            return bytes(map(BYTE_OF.__getitem__, name)) if _is_bytes(name) else name.encode()
        if byte := BYTE_PIECE.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()


def _is_bytes(name: str) -> bool:
    return all(symbol in BYTE_OF for symbol in name)


def _checked(flat: Sequence[int], length: int) -> list[Span]:
    if len(flat) % 2:
        raise UserError(f"passage_tokens needs pairs of start and end, not {len(flat)} numbers.")
    spans, reached = list(zip(flat[::2], flat[1::2], strict=True)), 0
    for start, end in spans:
        if start < 0 or end > length:
            raise UserError(
                f"passage_tokens [{start}, {end}] is out of range: the prompt has {length} tokens."
            )
        if not reached <= start < end:
            raise UserError(
                f"passage_tokens [{start}, {end}] is out of order: a span ends after it starts, "
                "and starts no earlier than the one before it ends."
            )
        reached = end
    return spans


def _tagged(tag: str, text: bytes, speller: Speller) -> list[Span]:
    """What stands inside the outermost tags. Some JSON writers escape <, > and /."""
    name = re.escape(speller.normalised(tag))
    spans, depth, start = [], 0, 0
    for found in re.finditer(rb"(?:<|\\u003[cC])(\\?/)?%b(?:>|\\u003[eE])" % name, text):
        if not found[1]:
            depth, start = depth + 1, start if depth else found.end()
        elif depth:
            depth -= 1
            if not depth and start < found.start():
                spans.append((start, found.start()))
    if depth:
        near = text[start : start + 40].decode(errors="ignore")
        raise UserError(f"passage_tag: the <{tag}> before {near!r} is not closed by </{tag}>.")
    return spans


def _occurrences(passages: Sequence[str], text: bytes, speller: Speller) -> list[Span]:
    missing = list(dict.fromkeys(passages))
    if len(missing) > MAX_PASSAGES:
        raise UserError(f"passage lists {len(missing):,} texts; the most is {MAX_PASSAGES:,}.")
    if not all(missing):
        raise UserError("passage must not be an empty text.")
    if sum(map(len, missing)) > MAX_COPIES * len(text):
        raise UserError("passage is not in the rendered prompt: it is many times as long.")

    def as_given(passage: str) -> set[bytes]:
        return {form.encode(errors="surrogatepass") for form in _escapes(passage)}

    def as_rewritten(passage: str) -> set[bytes]:
        """Templates trim a message, and tokenizers normalise it."""
        return {speller.normalised(form) for form in _escapes(passage.strip())} - {b""}

    spans: list[Span] = []
    for spellings in (as_given, as_rewritten):
        forms = {passage: spellings(passage) for passage in missing}
        found, matches = _search(set().union(*forms.values()), text)
        spans += matches
        missing = [passage for passage in missing if not forms[passage] & found]
        if not missing:
            return spans
    raise UserError(
        f"passage {reprlib.repr(missing[0])} is not in the rendered prompt; "
        "it must be quoted exactly, from a part that the chat template keeps."
    )


def _escapes(text: str) -> set[str]:
    """A tool may write its result as JSON, and the chat template may do so again."""
    forms = {text}
    for _ in range(2):
        forms |= {json.dumps(f, ensure_ascii=only)[1:-1] for f in forms for only in (False, True)}
    return forms


def _search(forms: set[bytes], text: bytes) -> tuple[set[bytes], list[Span]]:
    """Which of `forms` occur in `text`, and the spans that their occurrences cover."""
    patterns = sorted((form for form in forms if len(form) <= len(text)), key=lambda f: f[::-1])
    nested: list[bytes] = []
    for pattern in patterns:
        nested = [shorter for shorter in nested if pattern.endswith(shorter)] + [pattern]
        if len(nested) > MAX_NESTED:
            raise UserError(
                f"passage lists over {MAX_NESTED} texts of which each is the end of the next; "
                "list the longest alone, or use passage_tokens."
            )
    # The default may be a DFA, which takes a kilobyte for each byte of the passages.
    automaton = BytesAhoCorasick(patterns, implementation=Implementation.NoncontiguousNFA)
    matches = automaton.find_matches_as_indexes(text, overlapping=True)
    which, *edges = np.fromiter(chain.from_iterable(matches), np.int64).reshape(-1, 3).T
    opened, closed = (np.bincount(edge, minlength=len(text) + 1) for edge in edges)
    turns = np.diff((opened - closed).cumsum() > 0, prepend=False).nonzero()[0].tolist()
    found = {patterns[index] for index in np.bincount(which).nonzero()[0]}
    return found, list(zip(turns[::2], turns[1::2], strict=True))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
