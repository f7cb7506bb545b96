"""`marks.jsonl`: which replies were picked, and how they were marked. It is only appended to.

A reply stays in the band that it was first put in, so a new score changes no pick and no weight.
A band's replies are stored in the random order in which they are picked. So its picks are a random
sample of it however many more are asked for, and whichever replies have left the log.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter

from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.common import files

NAME = "marks.jsonl"
DEFAULT_PICKS = 50
Verdict = Literal["supported", "made up"]


class _Entry(BaseModel):
    version: Literal[1] = 1


class BandEntry(_Entry):
    band: list[str]  # as `members` names them
    density: float = Field(gt=0)


class PicksEntry(_Entry):
    picked: list[str]
    wanted: int  # --picks


class Mark(_Entry):
    key: str
    mark: Verdict
    by: str  # "page", or the sheet that it was read from
    spans: list[tuple[int, int]] = []  # the made-up sentences, if the marker pointed at them
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


Entry = BandEntry | PicksEntry | Mark
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


def members(keys: Sequence[str]) -> list[str]:
    """A name for each reply, since a log may hold the same chat more than once."""
    seen: Counter[str] = Counter()
    names = []
    for key in keys:
        seen[key] += 1
        names.append(key if seen[key] == 1 else f"{key}.{seen[key]}")
    return names


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self.read()

    def read(self) -> None:
        self.bands: list[BandEntry] = []
        self.picked: set[str] = set()
        self.wanted, self.top_ups = DEFAULT_PICKS, 0
        self.history: dict[str, list[Mark]] = defaultdict(list)  # by key; the last one counts
        refusal = "is not a version 1 entry. A later release may have written it."
        for _, entry in files.entries(self.path, _ENTRY, refusal):
            self._apply(entry)

    def mark_of(self, key: str) -> Mark | None:
        return marks[-1] if (marks := self.history.get(key)) else None

    def add(self, *entries: Entry) -> None:
        """Returns once they are on the disk."""
        if entries:
            files.append(self.path, (entry.model_dump_json() for entry in entries), durable=True)
        for entry in entries:
            self._apply(entry)

    def draw(
        self, keys: Sequence[str], scores: NDArray, count: int | None, seed: int
    ) -> survey.Sample:
        """The bands of this log. Replies that are new to the folder get bands of their own."""
        names, count = members(keys), count or self.wanted
        unplaced = {name: at for at, name in enumerate(names)}
        cuts = []
        for entry in self.bands:
            if present := [unplaced.pop(name) for name in entry.band if name in unplaced]:
                cuts.append((np.array(present), entry.density))
        stored, new = len(cuts), np.array([*unplaced.values()])
        if len(new):
            random = np.random.default_rng([seed, len(self.bands)])
            found = survey.cut(scores[new], random, count * len(new) / len(names))
            cuts += [(new[order], density) for order, density in found]

        bands = []
        entries: list[Entry] = []
        for n, ((order, _), band) in enumerate(zip(cuts, survey.pick(cuts, count), strict=True)):
            earlier = sum(names[at] in self.picked for at in order)
            bands.append(band._replace(picks=order[: max(len(band.picks), earlier, n < stored)]))
            if n >= stored and len(band.picks):  # a few new replies wait until they earn a pick
                entries.append(BandEntry(band=[names[at] for at in order], density=band.density))
        added = sorted({names[at] for band in bands for at in band.picks} - self.picked)
        if added or count != self.wanted:
            self.add(*entries, PicksEntry(picked=added, wanted=count))
        return survey.Sample(bands, self.top_ups)

    def _apply(self, entry: Entry) -> None:
        if isinstance(entry, BandEntry):
            self.bands.append(entry)
        elif isinstance(entry, PicksEntry):
            self.picked.update(entry.picked)
            self.top_ups += bool(self.history and entry.picked and entry.wanted > self.wanted)
            self.wanted = entry.wanted
        else:
            self.history[entry.key].append(entry)
