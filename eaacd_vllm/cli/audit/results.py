"""What an audit found, as it is stored in `results.json`."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.audit.judging import Judged
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.tables.sheet import Marks

_SHARES_FLAGGED = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)  # thresholds to show
# Rounded up, a threshold would miss all the replies that share the score it came from.
_THREE_DIGITS_DOWN = Context(prec=3, rounding=ROUND_FLOOR)


class Row(NamedTuple):
    """A reply that was judged."""

    judged: Judged
    weight: float  # how many replies it stands for; 0 unless it was picked
    mark: str | None  # "supported" or "made up"


class Threshold(BaseModel):
    threshold: float
    replies_flagged: float
    sentences_flagged: float
    caught: Estimate | None  # of the replies with an unsupported claim
    false_alarms: Estimate | None  # of the other replies


class Audit(BaseModel):
    version: Literal[1] = 1
    kind: Literal["audit"] = "audit"
    model: str  # that read the replies
    log: str
    judged: int
    not_judged: dict[str, int]  # by cause
    picked: int
    marked: int  # of those
    made_up: Estimate | None  # the share of replies with an unsupported claim
    threshold: float  # the chosen one
    thresholds: list[Threshold]
    serve_with: str = ""
    max_made_up: float | None = None
    warnings: list[str] = []
    rows: list[Row] = Field(default=[], exclude=True)  # worst first

    @property
    def chosen(self) -> Threshold:
        return next(each for each in self.thresholds if each.threshold == self.threshold)

    @property
    def passed(self) -> bool | None:
        """None without a limit, or until every pick is marked."""
        if self.max_made_up is None or self.made_up is None or self.marked < self.picked:
            return None
        return self.made_up.value <= self.max_made_up

    @property
    def verdict(self) -> str:
        flagged = (
            f"At the threshold {self.threshold:g}, {self.chosen.replies_flagged:.1%} of "
            f"{self.judged:,} replies have a flagged sentence. That is not the rate of made-up "
            "answers, since flags miss some and blame others."
        )
        left = self.picked - self.marked
        if (rate := self.made_up) is None:
            return f"{flagged} To learn the rate, mark the {left} replies that items.csv picks."
        wider = f" {left} picks are unmarked, which widens that." if left else ""
        return (
            f"About {rate.value:.0%} of the replies make a claim that their passages do not "
            f"support: with 95% confidence, between {math.floor(100 * rate.low)}% and "
            f"{math.ceil(100 * rate.high)}%, by {self.marked} marks.{wider} {flagged}"
        )


class Surveyed:
    """The judged replies, with their picks and marks."""

    def __init__(self, judged: Sequence[Judged], marks: Marks, count: int, seed: int) -> None:
        self.scores = np.array([each.score for each in judged])
        self.sentence_scores = np.array([s["unsupported"] for j in judged for s in j.sentences])
        self.bands = survey.pick(self.scores, _lots(judged, seed), count)
        weights = survey.weights(self.bands, len(judged))
        given = [marks.get(each.logged.key) for each in judged]
        self.made_up = np.array([np.nan if m is None else m != "right" for m in given], float)
        names = {None: None, "right": "supported"}
        self.rows = [
            Row(judged[at], weights[at], names.get(given[at], "made up"))
            for at in np.argsort(-self.scores, kind="stable")
        ]

    def at(self, threshold: float) -> Threshold:
        flagged = self.scores >= threshold
        return Threshold(
            threshold=threshold,
            replies_flagged=flagged.mean(),
            sentences_flagged=(self.sentence_scores >= threshold).sum()
            / max(1, len(self.sentence_scores)),
            caught=survey.share_among(self.bands, flagged, self.made_up == 1),
            false_alarms=survey.share_among(self.bands, flagged, self.made_up == 0),
        )

    def candidates(self) -> set[float]:
        levels = np.quantile(self.scores, 1 - np.array(_SHARES_FLAGGED))
        return {float(_THREE_DIGITS_DOWN.create_decimal(str(level))) for level in levels} - {0.0}

    def lowest_within(self, false_alarms: float) -> float | None:
        """The threshold that catches most while it flags no more of the sound replies than this."""
        rows = map(self.at, sorted(self.candidates() | {1.0}))
        within = (r for r in rows if r.false_alarms and r.false_alarms.value <= false_alarms)
        return next((row.threshold for row in within), None)


def _lots(judged: Sequence[Judged], seed: int) -> NDArray:
    """They follow from each reply, so a longer log or more picks keep most of the earlier ones."""
    seen: Counter[str] = Counter()
    lots = []
    for key in (each.logged.key for each in judged):
        seen[key] += 1
        lots.append(
            int.from_bytes(hashlib.sha256(f"{seed} {key} {seen[key]}".encode()).digest()[:6])
        )
    return np.array(lots) / 2**48
