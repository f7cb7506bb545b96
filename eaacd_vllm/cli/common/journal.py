"""Every reply of the server, written as it arrives, so that an interrupted run loses nothing."""

import base64
import hashlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter

from eaacd_vllm.cli.common.client import Json, Origin
from eaacd_vllm.cli.common.files import writing
from eaacd_vllm.cli.common.terminal import Warn, warn
from eaacd_vllm.errors import UserError

VERSION = 1
_STATE_TYPE = np.dtype("<f2")  # the states are RMS-normed, so they are far from its limits


def pack_state(values: Sequence[float]) -> str:
    """A hidden state as a journal holds it, in a seventh of the size of JSON numbers."""
    return base64.b64encode(np.asarray(values, _STATE_TYPE).tobytes()).decode()


def unpack_state(text: str) -> NDArray:
    return np.frombuffer(base64.b64decode(text, validate=True), _STATE_TYPE)


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True)

    version: Literal[1]
    key: str
    seconds: float
    dtype: str | None = None
    fingerprint: str | None = None  # `Origin.build`
    weights: str | None = None


class _Generated(_Entry):
    text: str
    confidence: float
    trace: list[Json]
    cut: bool | None = None
    hidden_means: dict[str, Annotated[str, AfterValidator(unpack_state)]] = {}  # by layer


class _Scored(_Entry):
    tokens: list[int]
    logprobs: list[float]


class _Facts(_Entry):
    facts: list[str]


class _Replied(_Entry):
    reply: str


class _Sentence(BaseModel):
    start: int
    end: int
    hidden_means: dict[str, Annotated[str, AfterValidator(unpack_state)]] = {}


class _Grounded(_Entry):
    sentences: list[_Sentence]


_SHAPES: TypeAdapter[_Entry] = TypeAdapter(_Generated | _Scored | _Facts | _Replied | _Grounded)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def key_of(*request: object) -> str:
    """Entries are found by what was asked, so changed data or options never meet stale ones."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """Replies of other weights, or in another dtype, than `origin`'s are left unused. Any other
    difference in the server may be harmless, so its replies are used, with a warning."""

    def __init__(self, folder: Path, origin: Origin, warn: Warn = warn) -> None:
        self.path, self._origin, self._warn = folder / "journal.jsonl", origin, warn
        self._entries: dict[str, list[Json]] = defaultdict(list)
        self._doubts: dict[str, str] = {}  # by key: how its replies' server differs from this one
        self._lock = threading.Lock()
        self._lap = time.monotonic()
        with writing(self.path):
            folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                lines = file.readlines()
                if lines and not lines[-1].endswith(b"\n"):
                    file.write(b"\n")
        other_dtypes, other_weights = set(), False
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                stored = _SHAPES.validate_python(entry)
            except (json.JSONDecodeError, UnicodeError):
                continue  # torn by a crash; its request is simply sent again
            except (ValueError, RecursionError):
                raise UserError(
                    f"{self.path}, line {number} is not a version {VERSION} journal entry: "
                    "delete that line, or choose another --output."
                ) from None
            if stored.weights and origin.weights and stored.weights != origin.weights:
                other_weights = True
                continue
            if stored.dtype and origin.dtype and stored.dtype != origin.dtype:
                other_dtypes.add(stored.dtype)
                continue
            self._entries[stored.key].append(entry)
            if not stored.fingerprint and not stored.dtype:
                self._doubts[stored.key] = "whose set-up was not recorded"
            elif stored.fingerprint != origin.build:
                self._doubts[stored.key] = f"that was set up differently ({stored.fingerprint})"
        if other_weights:
            warn(f"{self.path} has replies of other weights: they are kept there, but not used.")
        if other_dtypes:
            warn(
                f"{self.path} has replies in {' and '.join(sorted(other_dtypes))}, and the server "
                f"runs in {origin.dtype}: they are kept there, but not used."
            )

    def __getitem__(self, key: str) -> list[Json]:
        with self._lock:
            if doubt := self._doubts.pop(key, None):
                self._warn(
                    f"Replies in {self.path} from a server {doubt} are used with this one's. If "
                    "its dtype, quantisation or weights differed, choose another --output."
                )
            return list(self._entries.get(key, ()))

    def start_clock(self) -> None:
        self._lap = time.monotonic()

    def add(self, key: str, **reply: object) -> Json:
        """Each entry is charged the time since the last, so concurrent ones sum to wall time."""
        with self._lock:
            now = time.monotonic()
            entry = {"version": VERSION, "key": key, "seconds": round(now - self._lap, 6), **reply}
            entry |= self._origin.stored()
            self._lap = now
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
            self._entries[key].append(entry)
        return entry
