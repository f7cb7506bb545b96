"""Finds the passages that a request marks in its rendered prompt, and their tokens.

The search runs over the bytes that the tokens stand for, so a character may span several tokens,
and the tokens need not be the ones that the tokenizer would choose for their text.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation

from eaacd_vllm.api.requests.spelling import Reading, Spelling, readings
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Span
from eaacd_vllm.observers.grounding.sources import document_text
from eaacd_vllm.observers.grounding.tags import find_tags, names_in

# Together these keep the search linear in the prompt, whatever a request lists.
MAX_PASSAGES = 1024
MAX_COPIES = 8  # the passages' total length, over the prompt's
MAX_NESTED = 8  # passages that can end at one place

_CUT = "truncate_prompt_tokens may have cut this prompt, so"


class Found(NamedTuple):
    marked: list[Span]  # of tokens, sorted and merged: every occurrence of every passage
    passages: list[dict[str, str]]  # of tags and token spans: each one's `text`, and any names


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
    prompt = Spelling(tokenizer, tokens)
    if passage is None:
        return _tagged(str(tag), prompt, is_cut=lost is not None)
    return Found(_occurrences([passage] if isinstance(passage, str) else passage, prompt), [])


def find_documents(
    tokens: Sequence[int], tokenizer: Any, documents: Sequence[Mapping[str, str]]
) -> Found:
    """Those of a chat request's `documents` that its template has printed."""
    texts = [*filter(None, map(document_text, documents))]
    return Found(_occurrences(texts, Spelling(tokenizer, tokens), must_occur=False), [])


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
    if tokenizer is None:
        return Found(_merged(spans), [])
    prompt = Spelling(tokenizer, tokens)
    texts = (prompt.decoded(prompt.edges[start], prompt.edges[end]) for start, end in spans)
    return Found(_merged(spans), [{"text": text} for text in texts])


def _tagged(tag: str, prompt: Spelling, is_cut: bool) -> Found:
    """What stands inside the outermost pairs of tags."""
    # In Latin-1 a character is a byte, so the offsets hold.
    tags = find_tags(prompt.text.decode("latin-1"), prompt.normalised(tag).decode("latin-1"))
    if is_cut and (tags.has_unopened or tags.has_unclosed):
        has, lacks = (f"</{tag}>", f"<{tag}>")[:: 1 if tags.has_unopened else -1]
        raise UserError(f"{_CUT} that a {has} lacks its {lacks}; shorten it yourself.")
    marked, passages = [], []
    for _, (start, end), attributes in tags.pairs:
        if start < end:
            marked.append(prompt.tokens_over(start, end))
            names = names_in(attributes.encode("latin-1").decode(errors="replace"))
            passages.append(names | {"text": prompt.decoded(start, end)})
    return Found(_merged(marked), passages)


def _occurrences(passages: Sequence[str], prompt: Spelling, must_occur: bool = True) -> list[Span]:
    """The tokens that the passages cover."""
    distinct = dict.fromkeys(passages)
    if len(distinct) > MAX_PASSAGES:
        raise UserError(f"passage lists {len(distinct):,} texts; the most is {MAX_PASSAGES:,}.")
    missing = [passage for passage in distinct if passage.strip()]  # a blank occurs everywhere
    if sum(map(len, missing)) > MAX_COPIES * len(prompt.text):
        if not must_occur:
            return []
        raise UserError("passage is not in the rendered prompt: it is many times as long.")

    def as_given(passage: str) -> bytes:
        return passage.encode(errors="surrogatepass")

    def as_rewritten(passage: str) -> bytes:
        """Templates trim a message, and tokenizers normalise it."""
        return prompt.normalised(passage.strip())

    covered: list[Span] = []
    ways = list(readings(prompt.text))
    for spell in (as_given, as_rewritten):
        forms = {passage: spell(passage) for passage in missing}
        for reading in ways if forms else ():
            spans, found = _search({*forms.values()} - {b""}, reading)
            covered += spans
            missing = [passage for passage in missing if forms[passage] not in found]
    if missing and must_occur:
        raise UserError(
            f"passage {reprlib.repr(missing[0])} is not in the rendered prompt; "
            "it must be quoted exactly, from a part that the chat template keeps."
        )
    return _merged(prompt.tokens_over(*span) for span in covered)


def _search(forms: set[bytes], reading: Reading) -> tuple[list[Span], set[bytes]]:
    """The spans that the occurrences of `forms` cover, and the forms that occur."""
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
    return list(zip(turns[::2], turns[1::2], strict=True)), {patterns[n] for n in np.unique(which)}


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
