"""What an audit found, as it is stored in `results.json`."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.judging import Judged
from eaacd_vllm.cli.audit.ledger import Ledger
from eaacd_vllm.cli.common.stats import ALPHA, Estimate

_FEWEST = 10  # picks, on which a percentage or a new threshold may rest
_SHOWN = (0.1, 0.3, 0.5, 0.7, 0.9)  # thresholds, beside the default and the chosen one


class Share(BaseModel):
    """Of the made-up replies, or of the sound ones, going by the weighted picks."""

    value: float
    low: float
    high: float
    hits: int
    picks: int

    def __str__(self) -> str:
        if self.picks < _FEWEST:
            return f"{self.hits} of {self.picks} marked"
        return f"{self.value:.0%} ({_percent(self.low, self.high, ' to ')})"


class Threshold(BaseModel):
    threshold: float
    replies_flagged: float
    sentences_flagged: float
    caught: Share | None  # made-up replies with a flag on any sentence
    false_alarms: Share | None  # sound replies with one


class Effect(BaseModel):
    """How often a mode would have done one thing."""

    replies: int
    made_up: Share | None
    sound: Share | None


class Audit(BaseModel):
    version: Literal[1] = 1
    kind: Literal["audit"] = "audit"
    model: str  # that judged the replies
    log: str
    date: str
    command: str
    options: dict[str, object]  # which said what the sources are
    judged: int
    not_judged: dict[str, int]  # by cause. These replies are in the rate too
    no_source: int  # of the replies
    no_reply: int  # of the rows
    picked: int
    marked: int  # of those
    made_up: Estimate | None  # the share of all replies that have an unsupported claim
    verdict: str
    threshold: float
    chosen_by: str
    thresholds: list[Threshold]
    modes: dict[str, dict[str, Effect]]  # by mode, then by what it does to a reply
    mended: tuple[Share | None, Share | None]  # made-up replies, by `withhold`: surely; at most
    serve_with: str  # empty until the marks or --threshold back it
    max_made_up: float | None
    passed: bool | None  # None without a limit, or while the limit is inside the interval
    warnings: list[str]

    @property
    def share_mended(self) -> str:
        surely, perhaps = self.mended
        if not surely or not perhaps or surely == perhaps:
            return str(surely or "")
        if surely.picks < _FEWEST:
            return f"between {surely.hits} and {perhaps}"
        return f"between about {surely.value:.0%} and {perhaps.value:.0%}"

    @property
    def chosen(self) -> Threshold:
        return next(each for each in self.thresholds if each.threshold == self.threshold)


class Surveyed:
    """All of a log's replies, with their picks and the ledger's marks."""

    def __init__(
        self, judged: Sequence[Judged], ledger: Ledger, count: int | None, seed: int
    ) -> None:
        self.judged, self.ledger = judged, ledger
        self.keys = [each.logged.key for each in judged]
        self.is_judged = np.array([not each.fault for each in judged])
        self.scores = np.array([each.score for each in judged])
        ranks = np.where(self.is_judged, self.scores, 2)  # nothing vouches for the others
        self.sample = ledger.draw(self.keys, ranks, count, seed)
        self.weights = self.sample.weights()
        self.worst_first: list[int] = np.argsort(-ranks, kind="stable").tolist()
        self.unpicked = [at for at in self.worst_first if not self.weights[at]]
        # A key is a digest, so this order tells the marker nothing of the scores.
        self.queue: list[int] = sorted(np.flatnonzero(self.weights), key=self.keys.__getitem__)

    @property
    def made_up(self) -> NDArray:
        """1, 0 or NaN for each reply. Only the marks of picks count."""
        found = np.full(len(self.keys), np.nan)
        for at in self.queue:
            if mark := self.ledger.mark_of(self.keys[at]):
                found[at] = mark.mark == "made up"
        return found

    @property
    def marked(self) -> int:
        return int(np.isfinite(self.made_up).sum())

    @property
    def unmarked(self) -> set[int]:
        return {at for at in self.queue if not self.ledger.mark_of(self.keys[at])}

    def verdict(self) -> str:
        claim = "make a claim that their sources do not support"
        replies, left = f"{len(self.keys):,} replies", len(self.queue) - self.marked
        if not self.marked:
            return f"Mark {left} of the {replies} to learn how many {claim}."
        between = _percent(*self.sample.interval(self.made_up), " and ")
        wider = f" {left} picks are not marked yet, which widens that." if left else ""
        if (rate := self.sample.rate(self.made_up)) is None:
            return f"With 95% confidence, between {between} of the {replies} {claim}.{wider}"
        if rate.low == rate.high:
            return f"{self.made_up.sum():.0f} of the {replies} {claim}. All of them are marked."
        return (
            f"About {rate.value:.0%} of the {replies} {claim}: with 95% confidence, between "
            f"{between}, by {self.marked} marks.{wider}"
        )

    def thresholds(self, *own: float) -> list[Threshold]:
        entries = (entry["unsupported"] for each in self.judged for entry in each.sentences)
        sentences = np.array([score for score in entries if score is not None])
        return [
            Threshold(
                threshold=threshold,
                replies_flagged=(flagged := self._flagged(threshold))[self.is_judged].mean(),
                sentences_flagged=(sentences >= threshold).sum() / max(1, len(sentences)),
                caught=self._share(flagged, made_up=True),
                false_alarms=self._share(flagged, made_up=False),
            )
            for threshold in sorted({*_SHOWN, *own})
        ]

    def better_than(self, default: float, false_alarms: float) -> float | None:
        """The threshold that catches most while it flags no more of the sound replies than this,
        if the marks show that it beats the default. It lies midway between two picks' scores."""
        made_up = self.made_up
        picks = np.isfinite(made_up) & self.is_judged
        usual = self._share(self._flagged(default), made_up=False)
        if usual is None or usual.picks < _FEWEST or self.marked < len(self.queue):
            return None
        levels = np.unique([*self.scores[picks], 1.0])
        allowed = []
        for threshold in map(_between, levels[:-1], levels[1:]):
            alarms = self._share(flagged := self._flagged(threshold), made_up=False)
            if alarms and alarms.value <= false_alarms:
                allowed.append((self.weights @ (flagged & (made_up == 1)), threshold))
        if not allowed:
            return None
        _, best = max(allowed)
        changed = picks & (self._flagged(best) != self._flagged(default))
        count, wins = int(changed.sum()), int((self._flagged(best) == made_up)[changed].sum())
        by_chance = sum(math.comb(count, n) for n in range(wins, count + 1)) / 2**count
        return best if by_chance <= ALPHA or usual.low > false_alarms else None

    def modes(self, threshold: float) -> dict[str, dict[str, Effect]]:
        done = np.array(["" if x.fault else views.withheld(x, threshold)[0] for x in self.judged])

        def effect(*outcomes: str) -> Effect:
            hits = np.isin(done, outcomes)
            made_up, sound = self._share(hits, made_up=True), self._share(hits, made_up=False)
            return Effect(replies=hits.sum(), made_up=made_up, sound=sound)

        return {
            "withhold": {name: effect(name) for name in ("deliver", "shorten", "decline")},
            "decline": {"deliver": effect("deliver"), "decline": effect("shorten", "decline")},
        }

    def mended(self, threshold: float) -> tuple[Share | None, Share | None]:
        """A flag may be on the wrong sentence. Only a mark that points at sentences can tell."""
        surely, perhaps = np.zeros((2, len(self.keys)), bool)
        for at in self.queue:
            outcome, dropped = views.withheld(self.judged[at], threshold)
            spans = mark.spans if (mark := self.ledger.mark_of(self.keys[at])) else []
            are_gone = all(any(a <= start and end <= b for a, b in dropped) for start, end in spans)
            perhaps[at] = outcome != "deliver" and are_gone
            surely[at] = perhaps[at] and (outcome == "decline" or bool(spans))
        return self._share(surely, made_up=True), self._share(perhaps, made_up=True)

    def _flagged(self, threshold: float) -> NDArray:
        return self.is_judged & (self.scores >= threshold)

    def _share(self, hits: NDArray, made_up: bool) -> Share | None:
        among = self.is_judged & (self.made_up == made_up)
        if (found := self.sample.share_among(hits, among)) is None:
            return None
        return Share(**vars(found), hits=(hits & among).sum(), picks=among.sum())


def _between(low: float, high: float) -> float:
    """The middle, in as few digits as keep it near there."""
    middle = float(low + high) / 2
    rounded = (round(middle, digits) for digits in range(2, 17))
    return next((x for x in rounded if abs(x - middle) < (high - low) / 10), float(high))


def _percent(low: float, high: float, joint: str) -> str:
    """Rounded outwards, after the error of floating point is taken off."""
    return f"{math.floor(round(100 * low, 9))}%{joint}{math.ceil(round(100 * high, 9))}%"
