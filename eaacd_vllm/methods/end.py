"""END (Wu et al., 2025): z(v) − λ·H(v), with H(v) the entropy of v's logit across upper layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Contrast, Method, Rows, uncertainty
from eaacd_vllm.methods.dola import even_layers
from eaacd_vllm.options import Options

_VOCAB_TILE = 8192


class End(Method):
    keeps_implausible = True

    def __call__(self, rows: Rows, settings: Tensor, variant: None) -> Contrast:
        z = rows.head.project(rows.hidden)
        early = rows.head.project(torch.stack([rows.residual(j) for j in self.residual_layers()]))
        tiles = early.split(_VOCAB_TILE, -1)  # of [layers, R, V]; float32 copies stay small
        entropy = torch.cat([torch.special.entr(t.float().softmax(0)).sum(0) for t in tiles], -1)
        return Contrast(z - settings[0, :, None] * entropy, z, uncertainty(z))

    def settings(self, options: Options) -> Sequence[float]:
        return (options.end_lambda,)

    def variants(self) -> Sequence[Options]:
        return [Options()] if self.residual_layers() else []

    def residual_layers(self) -> Sequence[int]:
        return even_layers(self.shape, "high")

    def check(self, options: Options) -> None:
        if not self.residual_layers():
            raise UserError(f"decoding=end needs 3 layers or more, not {self.shape.layers}.")
