"""EAACD's options as one number per row, so that one CUDA graph serves any mix of requests."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eaacd_vllm.options import Options


class Settings(NamedTuple):
    """Each field is [R], float32; switches are 0 or 1."""

    groups: Tensor
    beta: Tensor
    threshold: Tensor  # negative when unset
    raw_gates: Tensor
    all_experts: Tensor
    confidence: Tensor  # the two terms of T_j; neither means the `router` ablation
    consistency: Tensor
    always_entropies: Tensor  # or -1 for never
    min_lambda: Tensor
    unflatten: Tensor

    @staticmethod
    def row(options: Options) -> tuple[float, ...]:
        return (
            options.eaacd_groups,
            options.eaacd_beta,
            -1 if options.eaacd_threshold is None else options.eaacd_threshold,
            options.eaacd_gates == "raw",
            options.eaacd_experts == "all",
            options.eaacd_reliability in ("full", "confidence"),
            options.eaacd_reliability in ("full", "consistency"),
            options.eaacd_entropies == "always",
            options.eaacd_min_lambda,
            options.eaacd_flatten == "off",
        )

    @staticmethod
    def padding(options: Options) -> tuple[float, ...]:
        *others, _, min_lambda, unflatten = Settings.row(options)
        return (*others, -1, min_lambda, unflatten)

    @classmethod
    def of(cls, options: Sequence[Options], device: torch.device | str = "cpu") -> "Settings":
        table = torch.tensor([cls.row(row) for row in options], dtype=torch.float32, device=device)
        return cls(*table.T)
