"""The kernels that a platform may replace with its own, before the model loads."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from eaacd_kernels import masked_attention


def _gumbel_noise(*args: Tensor | int) -> Tensor:
    from eaacd_vllm.engine.noise import gumbel_noise  # needs the Triton of vLLM's GPU runner

    return gumbel_noise(*args)  # type: ignore[arg-type]


@dataclass
class Kernels:
    shadow_attention: Callable[..., None] = masked_attention
    gumbel_noise: Callable[..., Tensor] = _gumbel_noise


KERNELS = Kernels()
