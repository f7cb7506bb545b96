"""Sampling. `slots` maps each row of the logits to its request's state."""

import math

import numpy as np
import torch
from torch import Tensor

from eaacd_vllm.cpu.registry import op


def _noise(seed: int, position: int, vocab: int, drafting: bool = False) -> Tensor:
    stream = np.random.default_rng([seed % 2**64, position, drafting])
    return torch.from_numpy(stream.gumbel(size=vocab))


def gumbel_noise(
    seeds: Tensor, positions: Tensor, slots: Tensor, tokens: Tensor, vocab: int
) -> Tensor:
    """`engine.noise.gumbel_noise`, for the sampler below."""
    pairs = zip(seeds[slots].tolist(), positions[tokens].tolist(), strict=True)
    return torch.stack([_noise(seed, position, vocab).float() for seed, position in pairs])


@op
def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    drafting: bool,
    fp64: bool,
) -> Tensor:
    """Reproducible for a seed and position, though not the GPU's random stream."""
    sampled = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and (heat := float(temperature[slot])) != 0:
            noise = _noise(int(seeds[slot]), int(positions[row]), logits.shape[1], drafting)
            sampled[row] = (logits[row] / (heat if apply_temperature else 1) + noise).argmax()
    return sampled


@op
def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    bias: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    restore_stops: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[slot]):
            ids = allowed_ids[slot, :count]
            kept = row[ids]
            row.fill_(-math.inf)[ids] = kept
        if count := int(num_biased[slot]):
            row[biased_ids[slot, :count]] += bias[slot, :count]
        if (count := int(num_stops[slot])) and position + 1 < min_lens[slot]:
            ids = stop_ids[slot, :count]
            kept = row[ids]
            row[ids] = -math.inf
            if check_all_masked and restore_stops[slot] and row.max() == -math.inf:
                row[ids] = kept
