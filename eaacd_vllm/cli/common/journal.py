"""Every reply of the server, written as it arrives, so that an interrupted run loses nothing."""

import base64
import hashlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.client import Json, Origin
from eaacd_vllm.cli.common.terminal import Warn, warn
from eaacd_vllm.errors import UserError

VERSION = 1
_NOT_AN_ENTRY = (
    f"is not a version {VERSION} journal entry: delete that line, or choose another --output."
)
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
    amateur: str | None = None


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


class _Grounded(_Entry):
    sentences: list[_Sentence]


class _Features(_Entry):
    features: Annotated[str, AfterValidator(unpack_state)]


_SHAPES: TypeAdapter[_Entry] = TypeAdapter(
    _Generated | _Scored | _Facts | _Replied | _Grounded | _Features
)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def key_of(*request: object) -> str:
    """Entries are found by what was asked, so changed data or options never meet stale ones."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """A run never mixes the replies of two servers. Those of other weights, another amateur or
    another dtype are left unused. Those of a server that differed in another way can be reported
    again, but not added to."""

    def __init__(self, folder: Path, origin: Origin, warn: Warn = warn) -> None:
        self.path, self._origin = folder / "journal.jsonl", origin
        self._entries: dict[str, list[Json]] = {}
        self._here = _server_of(origin.stored())
        self._in_use: tuple[Any, Any] | None = None  # the server whose replies this run has
        self._lock = threading.Lock()
        self._lap = time.monotonic()
        others = set()
        for entry, stored in files.entries(self.path, _SHAPES, _NOT_AN_ENTRY):
            if stored.weights and origin.weights and stored.weights != origin.weights:
                others.add("of other weights")
            elif stored.amateur and origin.amateur and stored.amateur != origin.amateur:
                others.add(f"of a server whose cd_amateur was {stored.amateur}")
            elif stored.dtype and origin.dtype and stored.dtype != origin.dtype:
                others.add(f"in {stored.dtype}, and the server runs in {origin.dtype}")
            else:
                self._entries.setdefault(stored.key, []).append(entry)
                self._in_use = self._here if _server_of(entry) == self._here else self._in_use
        for other in sorted(others):
            warn(f"{self.path} has replies {other}: they are kept there, but not used.")

    def __getitem__(self, key: str) -> list[Json]:
        with self._lock:
            entries = self._entries.get(key, [])
            if entries and not self._in_use:
                self._in_use = _server_of(entries[-1])
            return [entry for entry in entries if _server_of(entry) == self._in_use]

    @property
    def origin(self) -> Origin:
        """Of the replies that this run has."""
        if self._in_use in (None, self._here):
            return self._origin
        return Origin(*self._in_use or ())

    def start_clock(self) -> None:
        self._lap = time.monotonic()

    def add(self, key: str, **reply: object) -> Json:
        with self._lock:
            if self._in_use not in (None, self._here):
                raise UserError(
                    f"The replies in {self.path} are from a server that was set up otherwise, or "
                    "whose set-up was not recorded, and this run needs more of them. Start the "
                    "server as it was, or choose another --output."
                )
            self._in_use = self._here
            return self._append(key, reply | self._origin.stored())

    def verdict(self, key: str, ask: Callable[[], str | None]) -> str | None:
        """A grader's word, which holds whatever the server. None is not stored."""
        if key not in self._entries and (said := ask()):
            with self._lock:
                self._append(key, {"reply": said})
        return self._entries[key][0]["reply"] if key in self._entries else None

    def _append(self, key: str, reply: Json) -> Json:
        """Each entry is charged the time since the last, so concurrent ones sum to wall time."""
        now = time.monotonic()
        entry = {"version": VERSION, "key": key, "seconds": round(now - self._lap, 6), **reply}
        self._lap = now
        files.append(self.path, [json.dumps(entry)])
        self._entries.setdefault(key, []).append(entry)
        return entry


def _server_of(entry: Json) -> tuple[Any, Any]:
    return entry.get("dtype"), entry.get("fingerprint")
