"""DoLa (Chuang et al., 2023): log p − log q_j, for the early layer j that differs most from p."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Contrast, Method, Rows, Shape, uncertainty
from eaacd_vllm.options import Options


def even_layers(shape: Shape, half: str) -> list[int]:
    """Candidates in the `low` or `high` half. A tied head would map layer 0 to the input token."""
    return [
        layer
        for layer in range(2 if shape.tied_embeddings else 0, shape.layers, 2)
        if (layer < shape.layers / 2) == (half == "low")
    ]


def _overlap(log_p: Tensor, log_q: Tensor) -> Tensor:
    """2·(ln 2 − their Jensen-Shannon divergence), which for early layers would round to ln 2."""
    apart = log_p - log_q
    return (log_p.exp() * F.softplus(-apart) + log_q.exp() * F.softplus(apart)).sum(-1)


class Dola(Method):
    def __call__(self, rows: Rows, settings: Tensor, variant: str) -> Contrast:
        def log_probabilities(hidden: Tensor) -> Tensor:
            return rows.head.project(hidden).float().log_softmax(-1)

        z = rows.head.project(rows.hidden)
        log_p = z.float().log_softmax(-1)
        early = torch.stack([rows.residual(j) for j in even_layers(self.shape, variant)])
        overlaps = torch.stack([_overlap(log_p, log_probabilities(h)) for h in early])
        chosen = early.take_along_dim(overlaps.argmin(0)[None, :, None], 0)[0]  # [R, D]
        return Contrast(log_p - log_probabilities(chosen), z, uncertainty(z))

    def variant(self, options: Options) -> str:
        return options.dola_layers

    def variants(self) -> Sequence[Options]:
        halves = (Options(dola_layers="high"), Options(dola_layers="low"))
        return [options for options in halves if even_layers(self.shape, options.dola_layers)]

    def residual_layers(self) -> Sequence[int]:
        return even_layers(self.shape, "low") + even_layers(self.shape, "high")

    def check(self, options: Options) -> None:
        if not even_layers(self.shape, options.dola_layers):
            raise UserError(
                f"dola_layers={options.dola_layers} leaves no candidate among this model's "
                f"{self.shape.layers} layers; try the other half."
            )
