"""The file from `eaacd tune --checker`: which entailment model to load, and the head on it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from eaacd_vllm.observers.fitted import beside, load_fitted

SHIPPED = Path(__file__).with_name("shipped.json")
_GPU_WORKSPACE = 3 * 2**29  # a CUDA context, and the activations of one batch


class Linear(BaseModel):
    """Log-odds from the features of an `Output`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    intercept: float
    weights: list[Annotated[float, Field(ge=-1e6, le=1e6)]]


class Head(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    unsupported: Linear
    contradicted: Linear  # given that the sentence is unsupported
    makes_claim: Linear


class CheckerFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1]
    model: str = Field(min_length=1)  # a name on the Hugging Face hub, or a folder
    revision: str | None = None  # the hub's commit
    parameters: int = Field(ge=0)  # so that its memory is known before it loads
    threshold: float = Field(ge=0, le=1)
    fitted_on: list[str] = []  # digests of the RAGTruth sources in the fit
    head: Head

    @classmethod
    def load(cls, path: str | Path | None) -> Self:
        """None is the file that ships in the package."""
        path = SHIPPED if path is None else path
        file = load_fitted(cls, path, "checker")
        return file.model_copy(update={"model": beside(path, file.model)})


def gpu_bytes(file: CheckerFile) -> int:
    """What one checker needs of a GPU, where its weights are float32."""
    return 4 * file.parameters + _GPU_WORKSPACE
