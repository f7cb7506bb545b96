"""Step 6: the context positions that the token leans on most."""

from torch import Tensor

from eaacd_kernels import heavy_positions
from eaacd_vllm.methods.eaacd.settings import Settings


def find_mask(weights: Tensor, positions: Tensor, window: int, settings: Settings) -> Tensor:
    """[R, L] from attention `weights` [R, L]."""
    return heavy_positions(weights, positions, window, settings.beta, settings.threshold)
