"""A stored probe on the served model: the chance that the passages lack a sentence's claim."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.fitted import Probe, load_fitted, logistic
from eaacd_vllm.observers.grounding.words import TextFeature


class GroundingModel(BaseModel):
    """A sentence's log-odds are `intercept`, plus the mean of the probe's score over its tokens,
    plus each of `terms` times that feature of its text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1]
    model: str  # only a label
    fingerprint: str  # of the weights that it was fitted on
    threshold: float = Field(ge=0, le=1)
    intercept: float
    terms: dict[TextFeature, Annotated[float, Field(ge=-1e6, le=1e6)]] = {}
    probe: Probe

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return load_fitted(cls, path, "grounding", command=False)

    def check_model(self, name: str, fingerprint: str) -> None:
        if self.fingerprint != fingerprint:
            raise UserError(
                f"The grounding model was fitted on {self.model}, and {name} has other weights "
                f"(fingerprint {fingerprint}, not {self.fingerprint}); remove grounding_model."
            )

    def unsupported(self, mean_score: float, features: Mapping[TextFeature, float]) -> float:
        """A sentence that the model has not read has a score of NaN, and counts as unsupported."""
        text = sum(weight * features[name] for name, weight in self.terms.items())
        log_odds = self.intercept + mean_score + text
        return 1.0 if math.isnan(log_odds) else logistic(log_odds)
