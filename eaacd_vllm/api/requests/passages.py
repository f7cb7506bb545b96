"""Finds the passages that a request marks in its rendered prompt, and their tokens.

The search runs over the bytes that the tokens stand for, so a character may span several tokens,
and the tokens need not be the ones that the tokenizer would choose for their text.
"""

import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation

from eaacd_vllm.api.requests.spelling import Reading, TokenBytes, readings
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Passage, Span
from eaacd_vllm.observers.grounding.sources import document_text
from eaacd_vllm.observers.grounding.tags import find_tags, names_in

# Together these keep the search linear in the prompt, whatever a request lists.
MAX_PASSAGES = 1024
MAX_COPIES = 8  # the passages' total length, over the prompt's
MAX_NESTED = 8  # passages that can end at one place

_CUT = "truncate_prompt_tokens may have cut this prompt, so"


class Found(NamedTuple):
    marked: list[Span]  # of tokens, sorted and merged: every occurrence of every passage
    passages: list[Passage]


def find(
    tokens: Sequence[int],
    tokenizer: Any,
    passage: str | Sequence[str] | None = None,
    tag: str | None = None,
    spans: Sequence[int] | None = None,
    lost: str | None = None,
) -> Found:
    """By the one way that is given. `lost` is the end at which the prompt may have been cut."""
    if spans is not None:
        return _given_tokens(spans, tokens, tokenizer, lost)
    if passage is None and tag is None:
        return Found([], [])
    if tokenizer is None:
        raise UserError(
            "passage and passage_tag need a tokenizer, and this server has none; "
            "use passage_tokens."
        )
    spelling = TokenBytes(tokenizer)
    text, in_tokens = _spelled(tokens, spelling)
    if passage is None:
        tagged = _tagged(str(tag), text, spelling, is_cut=lost is not None)
        passages = [
            Passage(index=index, text=_text(text[slice(*span)]), tokens=in_tokens(span), **named)
            for index, (span, named) in enumerate(tagged)
        ]
        return Found(_merged(each.tokens for each in passages), passages)
    given = [passage] if isinstance(passage, str) else passage
    covered, firsts = _occurrences(given, text, spelling)
    passages = [
        Passage(index=index, text=one, tokens=in_tokens(firsts[one]))
        for index, one in enumerate(given)
        if one in firsts
    ]
    return Found(_merged(map(in_tokens, covered)), passages)


def find_documents(
    tokens: Sequence[int], tokenizer: Any, documents: Sequence[Mapping[str, str]]
) -> Found:
    """Those of a chat request's `documents` that its template has printed."""
    spelling = TokenBytes(tokenizer)
    text, in_tokens = _spelled(tokens, spelling)
    given = [*map(document_text, documents)]
    covered, firsts = _occurrences([*filter(None, given)], text, spelling, must_occur=False)
    passages = [
        Passage(
            index=index,
            text=one,
            tokens=in_tokens(firsts[one]),
            id=document.get("id", document.get("doc_id")),
            title=document.get("title"),
            url=document.get("url"),
        )
        for index, (one, document) in enumerate(zip(given, documents, strict=True))
        if one in firsts
    ]
    return Found(_merged(map(in_tokens, covered)), passages)


def _spelled(tokens: Sequence[int], spelling: TokenBytes) -> tuple[bytes, Callable[[Span], Span]]:
    """The prompt's bytes, and the function from a span of those to the tokens that cover it."""
    pieces = spelling.pieces(tokens)
    ends = list(accumulate(map(len, pieces)))

    def in_tokens(span: Span) -> Span:
        return bisect_right(ends, span[0]), bisect_left(ends, span[1]) + 1

    return b"".join(pieces), in_tokens


def _text(spelled: bytes) -> str:
    return spelled.decode(errors="replace")


def _given_tokens(
    flat: Sequence[int], tokens: Sequence[int], tokenizer: Any, lost: str | None
) -> Found:
    if lost == "head":
        raise UserError(f"{_CUT} passage_tokens could mark other tokens; shorten it yourself.")
    if len(flat) % 2:
        raise UserError(f"passage_tokens needs pairs of start and end, not {len(flat)} numbers.")
    spans, reached = list(zip(flat[::2], flat[1::2], strict=True)), 0
    for start, end in spans:
        if start < 0 or end > len(tokens):
            raise UserError(
                f"passage_tokens [{start}, {end}] is out of range: "
                f"the prompt has {len(tokens)} tokens."
            )
        if not reached <= start < end:
            raise UserError(
                f"passage_tokens [{start}, {end}] is out of order: a span ends after it starts, "
                "and starts no earlier than the one before it ends."
            )
        reached = end
    pieces = TokenBytes(tokenizer).pieces(tokens) if tokenizer else []
    passages = [
        Passage(index=index, text=_text(b"".join(pieces[slice(*span)])), tokens=span)
        for index, span in enumerate(spans)
    ]
    return Found(_merged(spans), passages)


def _tagged(
    tag: str, text: bytes, spelling: TokenBytes, is_cut: bool
) -> list[tuple[Span, dict[str, str]]]:
    """What stands inside the outermost pairs of tags, and their attributes."""
    # In Latin-1 a character is a byte, so the offsets hold.
    tags = find_tags(text.decode("latin-1"), spelling.normalised(tag).decode("latin-1"))
    if is_cut and (tags.has_unopened or tags.has_unclosed):
        has, lacks = (f"</{tag}>", f"<{tag}>")[:: 1 if tags.has_unopened else -1]
        raise UserError(f"{_CUT} that a {has} lacks its {lacks}; shorten it yourself.")
    return [
        (inner, names_in(_text(attributes.encode("latin-1"))))
        for _, inner, attributes in tags.pairs
        if inner[0] < inner[1]
    ]


def _occurrences(
    passages: Sequence[str], text: bytes, spelling: TokenBytes, must_occur: bool = True
) -> tuple[list[Span], dict[str, Span]]:
    """The spans of `text` that the passages cover, and where each one first occurs."""
    distinct = dict.fromkeys(passages)
    if len(distinct) > MAX_PASSAGES:
        raise UserError(f"passage lists {len(distinct):,} texts; the most is {MAX_PASSAGES:,}.")
    if not all(distinct):
        raise UserError("passage must not be an empty text.")
    missing = [passage for passage in distinct if passage.strip()]  # a blank occurs everywhere
    if sum(map(len, missing)) > MAX_COPIES * len(text):
        if not must_occur:
            return [], {}
        raise UserError("passage is not in the rendered prompt: it is many times as long.")

    def as_given(passage: str) -> bytes:
        return passage.encode(errors="surrogatepass")

    def as_rewritten(passage: str) -> bytes:
        """Templates trim a message, and tokenizers normalise it."""
        return spelling.normalised(passage.strip())

    covered: list[Span] = []
    firsts: dict[str, Span] = {}
    ways = list(readings(text))
    for spell in (as_given, as_rewritten):
        forms = {passage: spell(passage) for passage in missing}
        for reading in ways if forms else ():
            spans, found = _search({*forms.values()} - {b""}, reading)
            covered += spans
            firsts = {one: found[form] for one, form in forms.items() if form in found} | firsts
        missing = [passage for passage in missing if passage not in firsts]
    if missing and must_occur:
        raise UserError(
            f"passage {reprlib.repr(missing[0])} is not in the rendered prompt; "
            "it must be quoted exactly, from a part that the chat template keeps."
        )
    return covered, firsts


def _search(forms: set[bytes], reading: Reading) -> tuple[list[Span], dict[bytes, Span]]:
    """The spans that the occurrences of `forms` cover, and the first of each that occurs."""
    text, origins = reading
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
    which, starts, ends = np.fromiter(chain.from_iterable(matches), np.int64).reshape(-1, 3).T
    opened, closed = (np.bincount(edge, minlength=len(text) + 1) for edge in (starts, ends))
    turns = origins[np.diff((opened - closed).cumsum() > 0, prepend=False)].tolist()
    firsts = {
        patterns[pattern]: (int(origins[starts[match]]), int(origins[ends[match]]))
        for pattern, match in zip(*np.unique(which, return_index=True), strict=True)
    }
    return list(zip(turns[::2], turns[1::2], strict=True)), firsts


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
