"""Step 6: the context positions that the token leans on most."""

import torch
from torch import Tensor

from eaacd_vllm.methods.eaacd.settings import Settings


def find_mask(weights: Tensor, positions: Tensor, window: int, settings: Settings) -> Tensor:
    """[R, L] from attention `weights` [R, L], which are 0 wherever a row cannot see."""
    # Position 0 is an attention sink, so it is neither counted nor masked.
    mean = weights[:, 1:].sum(-1) / positions.clamp(1, window)
    limit = torch.where(settings.threshold < 0, settings.beta * mean, settings.threshold)
    index = torch.arange(weights.shape[1], device=weights.device)
    return (weights > limit[:, None]) & (index > 0) & (index < positions[:, None])
