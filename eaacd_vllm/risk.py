"""The risk model: a calibrated probability that an answer is wrong, computed from its trace.

The server loads this module, so it needs no scikit-learn; `evaluation.calibration` does the fit.
"""

import math
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from eaacd_vllm.errors import UserError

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
]


def logprob_features(trace: Trace) -> dict[Feature, float]:
    """What the plain model thought of the answer. Every method's trace has these."""
    logprobs = [max(step["plain_logprob"], LOWEST_LOGPROB) for step in trace]
    entropies = [step["lambda"] for step in trace]
    return {
        "mean_logprob": fmean(logprobs),
        "min_logprob": min(logprobs),
        "first_logprob": logprobs[0],
        "mean_entropy": fmean(entropies),
        "max_entropy": max(entropies),
        "log_length": math.log(len(trace)),
    }


def disagreement_features(trace: Trace) -> dict[Feature, float]:
    """How far the method departed from plain decoding."""
    return {
        "changed_share": fmean(step["token_id"] != step["plain_token_id"] for step in trace),
        "logprob_shift": fmean(
            max(step["logprob"], LOWEST_LOGPROB) - max(step["plain_logprob"], LOWEST_LOGPROB)
            for step in trace
        ),
    }


def expert_features(trace: Trace) -> dict[Feature, float]:
    """What the expert groups did. Only EAACD's traces have these."""
    if not all(step.get("penalties") and len(step["reliability"]) > 1 for step in trace):
        return {}
    return {
        "reliability_gap": fmean(s["reliability"][0] - max(s["reliability"][1:]) for s in trace),
        "mean_penalty": fmean(fmean(step["penalties"]) for step in trace),
        "high_group_size": fmean(len(step["high_group"]) for step in trace),
        "masked_count": fmean(len(step["masked_positions"]) for step in trace),
    }


def features(trace: Trace) -> dict[Feature, float]:
    if not trace:
        return {}
    return logprob_features(trace) | disagreement_features(trace) | expert_features(trace)


class Term(BaseModel):
    """One feature's share of the log-odds: weight * (value - mean)."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: float
    weight: float


class RiskModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1]
    model: str  # the checkpoint whose answers it was fitted on
    method: str
    intercept: float
    terms: dict[Feature, Term]
    error_rate: float = Field(gt=0, lt=1)  # what the threshold was chosen for
    threshold: float = Field(ge=0, le=1)
    fitted_on: list[str] = []  # digests of the questions, for evaluations to leave out

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise UserError(f"Cannot read the risk model {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            cause = "it is not UTF-8 text"
        except ValidationError as error:
            # A wrong version explains every other complaint, so it goes first.
            first = min(error.errors(), key=lambda e: e["loc"] != ("version",))
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UserError(f"{path} is not a risk model from `eaacd tune --risk` ({cause}).")

    def predict(self, trace: Trace) -> float:
        """The probability that the answer is wrong. No answer at all is certainly wrong."""
        return self.from_features(features(trace))

    def from_features(self, values: dict[Feature, float]) -> float:
        if not values:
            return 1.0
        # A feature that this method's trace lacks counts as average.
        log_odds = self.intercept + sum(
            term.weight * (values.get(name, term.mean) - term.mean)
            for name, term in self.terms.items()
        )
        return 0.5 * (1 + math.tanh(log_odds / 2))  # the logistic function, free of overflow

    def abstains(self, risk: float) -> bool:
        return risk >= self.threshold
