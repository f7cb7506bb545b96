"""The two controls, which every server offers."""

import torch
from torch import Tensor

from eaacd_vllm.methods.base import Contrast, Method, Rows, uncertainty


class Plain(Method):
    """z. Runs only for a cut-off or a trace; other plain rows never leave stock vLLM."""

    def __call__(self, rows: Rows, settings: Tensor, variant: None) -> Contrast:
        z = rows.head.project(rows.hidden)
        return Contrast(z.to(torch.float32, copy=True), z, uncertainty(z))


class Temper(Method):
    """(1 − λ)·z: EAACD's flattening, with no experts."""

    def __call__(self, rows: Rows, settings: Tensor, variant: None) -> Contrast:
        z = rows.head.project(rows.hidden)
        weight = uncertainty(z)
        return Contrast((1 - weight[:, None]) * z, z, weight)
