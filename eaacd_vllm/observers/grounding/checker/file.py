"""The file from `eaacd tune --checker`: which entailment model to load, and the head on it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from eaacd_vllm.observers.fitted import Stored, Weight, beside, load_fitted

SHIPPED = Path(__file__).with_name("shipped.json")
_GPU_WORKSPACE = 3 * 2**29  # a CUDA context, and the activations of one batch


class Linear(Stored):
    """Log-odds from the features of an `Output`."""

    intercept: float
    weights: list[Weight]


class Head(Stored):
    unsupported: Linear
    contradicted: Linear  # given that the sentence is unsupported
    makes_claim: Linear


class CheckerFile(Stored):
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

    @property
    def gpu_bytes(self) -> int:
        """What one checker needs of a GPU, where its weights are float32."""
        return 4 * self.parameters + _GPU_WORKSPACE
