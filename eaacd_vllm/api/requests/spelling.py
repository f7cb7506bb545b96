"""The bytes that a prompt's tokens stand for, and what those say once JSON escapes are read."""

import json
import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Span
from eaacd_vllm.observers.grounding.tags import JSON_ESCAPE

_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_ESCAPE = re.compile(JSON_ESCAPE.encode())


class Spelling:
    """Of some tokens of a byte-level or a SentencePiece vocabulary.

    A tokenizer's own decoding gives whole characters only, and streaming it takes quadratic time
    over a run of broken ones.
    """

    def __init__(self, tokenizer: Any, tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        sample = tokenizer.convert_ids_to_tokens(tokenizer.encode("a b", add_special_tokens=False))
        self._is_byte_level = "Ġ" in str(sample)
        pieces = self._pieces(tokens)
        self.text = b"".join(pieces)
        self.edges = [0, *accumulate(map(len, pieces))]  # token n is text[edges[n] : edges[n + 1]]

    def decoded(self, start: int = 0, end: int | None = None) -> str:
        return self.text[start:end].decode(errors="replace")

    def tokens_over(self, start: int, end: int) -> Span:
        """The places of those that overlap text[start:end]."""
        return bisect_right(self.edges, start) - 1, bisect_left(self.edges, end)

    def normalised(self, text: str) -> bytes:
        """`text` as a prompt's tokens would spell it, less the space that SentencePiece adds."""
        if any("\ud800" <= character <= "\udfff" for character in set(text)):
            raise UserError(f"{reprlib.repr(text)} holds half a character (a lone surrogate).")
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return b"".join(self._pieces(tokens)).strip()

    def _pieces(self, tokens: Sequence[int]) -> list[bytes]:
        last = self._tokenizer.max_token_id  # a model may have more ids than its tokenizer
        known = [token for token in set(tokens) if 0 <= token <= last]
        names = self._tokenizer.convert_ids_to_tokens(known, skip_special_tokens=False)
        spelled = dict(zip(known, map(self._bytes, names), strict=True))
        return [spelled.get(token, b"") for token in tokens]

    def _bytes(self, name: str | bytes | None) -> bytes:
        if not isinstance(name, str):
            return name or b""
        if self._is_byte_level:  # an added token may be stored as plain text
            is_bytes = all(symbol in _BYTE_OF for symbol in name)
            return bytes(map(_BYTE_OF.__getitem__, name)) if is_bytes else name.encode()
        if byte := _BYTE_PIECE.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()


class Reading(NamedTuple):
    text: bytes
    origins: NDArray  # where each of its bytes, and its end, stand in the prompt's own


def readings(text: bytes) -> Iterator[Reading]:
    """As it stands, then with its escapes read once and twice: a tool may write its result as
    JSON, and the chat template may do so again. Each language's writer escapes other characters."""
    reading = Reading(text, np.arange(len(text) + 1))
    yield reading
    for _ in range(2):
        if not _ESCAPE.search(reading.text):
            return
        reading = _unescaped(reading)
        yield reading


def _unescaped(reading: Reading) -> Reading:
    kept = np.ones(len(reading.origins), bool)

    def read(escape: re.Match[bytes]) -> bytes:
        character = json.loads(b'"%b"' % escape[0]).encode(errors="surrogatepass")
        kept[escape.start() + len(character) : escape.end()] = False
        return character

    return Reading(_ESCAPE.sub(read, reading.text), reading.origins[kept])
