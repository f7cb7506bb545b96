"""What the files of a risk model, a checker and a grounding probe have in common."""

import logging
import math
import os
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from eaacd_vllm.errors import UserError

logger = logging.getLogger(f"vllm.{__name__}")

_Fitted = TypeVar("_Fitted", bound=BaseModel)
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]  # so that a sum of them fits float32


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Probe(Stored):
    """A token's score is `weights` times the RMS-normed residual after `layer` decoder layers."""

    layer: int = Field(ge=0)
    weights: list[Weight] = Field(min_length=1)

    def check_shape(self, kind: str, checkpoint: str, layers: int, hidden_size: int) -> None:
        if self.layer >= layers or len(self.weights) != hidden_size:
            raise UserError(
                f"The {kind} model's probe has {len(self.weights)} weights at layer {self.layer}, "
                f"but {checkpoint} has {layers} layers of size {hidden_size}."
            )


def load_fitted(
    format_: type[_Fitted], path: str | Path, kind: str, command: bool = True
) -> _Fitted:
    """`kind` is the flag of `eaacd tune` that writes such files, if there is such a `command`."""
    try:
        return format_.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the {kind} model {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except ValidationError as error:
        # A wrong version explains every other complaint, so it goes first.
        first = min(error.errors(), key=lambda e: e["loc"] != ("version",))
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    origin = f" from `eaacd tune --{kind}`" if command else ""
    raise UserError(f"{path} is not a {kind} model{origin} ({cause}).")


def beside(file: str | Path, name: str) -> str:
    """The path that `name` means in `file`: in the working directory, or else beside `file`.

    A name that is in neither may be a model's on the hub. Links are not followed, because those of
    a Kubernetes ConfigMap lead to a folder that each update deletes.
    """
    near = os.path.join(os.path.dirname(os.path.expanduser(file)), name)
    if not (name and os.path.exists(near)):
        return name
    if not os.path.exists(name):
        return near
    if not os.path.samefile(name, near):
        logger.warning("%s in %s means %s, and not %s.", name, file, os.path.abspath(name), near)
    return name


def logistic(log_odds: float) -> float:
    return 0.5 * (1 + math.tanh(log_odds / 2))  # unlike exp, tanh cannot overflow
