"""The activation of vision encoders, whose layer looks its kernel up even if it never calls it."""

from torch import Tensor

from eaacd_vllm.cpu.registry import op


@op("out")
def gelu_quick(out: Tensor, x: Tensor) -> None:
    out.copy_(x * (1.702 * x).sigmoid())
