"""The risk model: a calibrated probability that an answer is wrong, computed from its trace.

The server loads this module, so it needs no scikit-learn; `cli/tune/risk` does the fit.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import Field, model_validator

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.fitted import Probe, Stored, load_fitted, logistic
from eaacd_vllm.options import Options

Trace = list[dict[str, Any]]

# Log-probabilities are clipped here, or one token outside a cut-off would swamp every feature.
LOWEST_LOGPROB = -30.0

Feature = Literal[
    "mean_logprob",
    "min_logprob",
    "first_logprob",
    "mean_entropy",
    "max_entropy",
    "log_length",
    "changed_share",
    "logprob_shift",
    "reliability_gap",
    "mean_penalty",
    "high_group_size",
    "masked_count",
    "probe",
]
LOGPROB_FEATURES: tuple[Feature, ...] = get_args(Feature)[:6]
DISAGREEMENT_FEATURES: tuple[Feature, ...] = get_args(Feature)[6:8]
EXPERT_FEATURES: tuple[Feature, ...] = get_args(Feature)[8:12]

# These change how much is computed, and not the answer.
_SHORTCUTS = ("eaacd_skip", "eaacd_entropies", "cad_skip")
_FAR_LONGER = 2  # times the fit's longest answer


class Signals(NamedTuple):
    """All that the risk needs to know of one token. NaN stands for what a method lacks."""

    plain_logprob: float
    entropy: float
    changed: float
    logprob: float
    reliability_gap: float = math.nan
    mean_penalty: float = math.nan
    high_group_size: float = math.nan
    masked_count: float = math.nan
    probe: float = math.nan

    @classmethod
    def of(cls, step: Mapping[str, Any]) -> Self:
        """From an entry of a trace."""
        signals = cls(
            step["plain_logprob"],
            step["lambda"],
            float(step["token_id"] != step["plain_token_id"]),
            step["logprob"],
            probe=math.nan if step.get("probe") is None else step["probe"],
        )
        if not (step.get("penalties") and len(step["reliability"]) > 1):
            return signals
        return signals._replace(
            reliability_gap=step["reliability"][0] - max(step["reliability"][1:]),
            mean_penalty=fmean(step["penalties"]),
            high_group_size=len(step["high_group"]),
            masked_count=len(step["masked_positions"]),
        )


class RunningFeatures:
    """A running summary of an answer, so that a stream's risk costs the same at every token."""

    def __init__(self) -> None:
        self.count = 0
        self._sums = [0.0] * len(Signals._fields)
        self._first_logprob, self._min_logprob, self._max_entropy = 0.0, math.inf, -math.inf

    def add(self, signals: Signals) -> None:
        plain = max(signals.plain_logprob, LOWEST_LOGPROB)
        logprob = max(signals.logprob, LOWEST_LOGPROB)
        clipped = signals._replace(plain_logprob=plain, logprob=logprob)
        self._sums = [total + value for total, value in zip(self._sums, clipped, strict=True)]
        if not self.count:
            self._first_logprob = plain
        self._min_logprob = min(self._min_logprob, plain)
        self._max_entropy = max(self._max_entropy, signals.entropy)
        self.count += 1

    def features(self) -> dict[Feature, float]:
        """Without those that some token lacked."""
        if not self.count:
            return {}
        mean = Signals(*(total / self.count for total in self._sums))
        values: dict[Feature, float] = {
            "mean_logprob": mean.plain_logprob,
            "min_logprob": self._min_logprob,
            "first_logprob": self._first_logprob,
            "mean_entropy": mean.entropy,
            "max_entropy": self._max_entropy,
            "log_length": math.log(self.count),
            "changed_share": mean.changed,
            "logprob_shift": mean.logprob - mean.plain_logprob,
        }
        optional = (*EXPERT_FEATURES, "probe")
        return values | {n: v for n in optional if not math.isnan(v := getattr(mean, n))}


def features(trace: Trace) -> dict[Feature, float]:
    running = RunningFeatures()
    for step in trace:
        running.add(Signals.of(step))
    return running.features()


def shaping_options(options: Options) -> dict[str, Any]:
    """The options that bear on a method's answers."""
    keys = (key for key in options.declaration.keys if key not in _SHORTCUTS)
    return {"plausibility": options.cutoff} | {key: getattr(options, key) for key in keys}


class Term(Stored):
    """One feature's share of the log-odds: weight * (value - mean)."""

    mean: float
    weight: float


class RiskModel(Stored):
    version: Literal[1, 2, 3]
    model: str  # the checkpoint whose answers it was fitted on
    fingerprint: str | None = None  # of its weights; where there is one, the name is only a label
    method: str
    options: dict[str, str | int | float | None] = {}  # from `shaping_options`
    intercept: float
    terms: dict[Feature, Term]
    error_rate: float = Field(gt=0, lt=1)  # what the threshold was chosen for
    confidence: float | None = Field(default=None, gt=0, lt=1)  # None: an estimate, as in version 1
    threshold: float = Field(ge=0, le=1)
    probe: Probe | None = None
    temperature: float = Field(default=0.0, ge=0)  # of its answers; 0 before version 3
    longest_answer: int | None = Field(default=None, ge=1)  # in tokens; None before version 3
    fitted_on: list[str] = []  # digests of the questions, for evaluations to leave out

    @model_validator(mode="after")
    def _probe_has_its_term(self) -> Self:
        if (self.probe is None) == ("probe" in self.terms):
            raise ValueError("probe and terms.probe need each other")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return load_fitted(cls, path, "risk")

    def check_model(self, name: str, fingerprint: str | None) -> None:
        """Raise `UserError` unless this is the checkpoint that it was fitted on."""
        if self.fingerprint and fingerprint:
            if self.fingerprint != fingerprint:
                raise UserError(
                    f"The risk model was fitted on {self.model}, and {name} has other weights "
                    f"(fingerprint {fingerprint}, not {self.fingerprint}); fit another with "
                    "`eaacd tune --risk`."
                )
        elif self.model != name:
            # A folder's name proves nothing: many are called checkpoint-500.
            moved = f' If it only moved, add "fingerprint": "{fingerprint}" to the file.'
            raise UserError(
                f"The risk model was fitted on {self.model}, not {name}; fit another with "
                f"`eaacd tune --risk`.{moved if fingerprint else ''}"
            )

    def mismatch(self, options: Options) -> str | None:
        """Why its risks would not hold for answers under these options, if they would not."""
        name, *settings = self.method.split(":")
        if name != options.decoding:
            return f"The risk model was fitted on answers of {name}, not {options.decoding}."
        # Version 1 knows only the options in the method's label, such as eaacd:beta=2.
        labelled = {"plausibility": "0"} if name == PLAIN else {}
        labelled |= {key: value for key, _, value in (text.partition("=") for text in settings)}
        fitted: Mapping[str, Any] = self.options or labelled
        for key, value in shaping_options(options).items():
            expected = fitted.get(key, fitted.get(key.removeprefix(f"{name}_"), value))
            if not _same(expected, value):
                return f"The risk model was fitted on answers with {key}={expected}, not {value}."
        return None

    def outside_fit(self, temperature: float, truncates: bool, tokens: int) -> str | None:
        """How an answer is unlike those that it was fitted on, if it is. `truncates` says that it
        was sampled with top-k, top-p or min-p."""
        fitted = "The risk model was fitted on answers"
        if not math.isclose(temperature, self.temperature, abs_tol=1e-3):
            return f"{fitted} at temperature {self.temperature:g}, not {temperature:g}."
        if temperature and truncates:
            return f"{fitted} sampled without top_k, top_p or min_p."
        if self.longest_answer and tokens > _FAR_LONGER * self.longest_answer:
            return f"{fitted} of at most {self.longest_answer} tokens."
        return None

    def from_features(self, values: dict[Feature, float]) -> float:
        """The probability that the answer is wrong. No answer at all is certainly wrong."""
        if not values or (self.probe and "probe" not in values):  # what cannot be judged is risky
            return 1.0
        # A feature that this method's trace lacks counts as average.
        log_odds = self.intercept + sum(
            term.weight * (values.get(name, term.mean) - term.mean)
            for name, term in self.terms.items()
        )
        if math.isnan(log_odds):
            return 1.0
        return logistic(log_odds)

    def abstains(self, risk: float, threshold: float | None = None) -> bool:
        return risk >= (self.threshold if threshold is None else threshold)


def _same(written: Any, value: Any) -> bool:
    try:
        return float(written) == value
    except (TypeError, ValueError):
        return written == value
