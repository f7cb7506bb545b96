"""Every reply of the server, written as it arrives, so that an interrupted run loses nothing."""

import hashlib
import json
import threading
import time
from collections import defaultdict
from pathlib import Path

from eaacd_vllm.client import Json
from eaacd_vllm.errors import UserError

VERSION = 1


def key_of(*request: object) -> str:
    """Entries are found by what was asked, so changed data or options never meet stale ones."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.jsonl"
        self._entries: dict[str, list[Json]] = defaultdict(list)
        self._lock = threading.Lock()
        self._lap = time.monotonic()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                lines = file.readlines()
                if lines and not lines[-1].endswith(b"\n"):
                    file.write(b"\n")
        except OSError as error:
            raise UserError(f"Cannot write to the folder {folder}: {error.strerror}.") from None
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # torn by a crash; its request is simply sent again
            if not isinstance(entry, dict) or entry.get("version") != VERSION or "key" not in entry:
                raise UserError(
                    f"{self.path}, line {number} is not a version {VERSION} journal entry: "
                    "choose another --output."
                )
            self._entries[entry["key"]].append(entry)

    def __getitem__(self, key: str) -> list[Json]:
        with self._lock:
            return list(self._entries.get(key, ()))

    def start_clock(self) -> None:
        self._lap = time.monotonic()

    def add(self, key: str, **reply: object) -> Json:
        """Each entry is charged the time since the last, so concurrent ones sum to wall time."""
        with self._lock:
            now = time.monotonic()
            entry = {"version": VERSION, "key": key, "seconds": round(now - self._lap, 6), **reply}
            self._lap = now
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
            self._entries[key].append(entry)
        return entry
