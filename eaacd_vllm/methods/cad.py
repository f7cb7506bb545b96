"""Context-aware decoding (Shi et al., 2023): z + α·(z − z̃), with z̃ blind to the passage."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from eaacd_vllm.methods.base import (
    Contrast,
    Method,
    Rows,
    Skip,
    WithoutPassage,
    jensen_shannon,
    uncertainty,
)
from eaacd_vllm.options import Options

_ADAPTIVE = -1.0  # in place of α


class ContextAware(Method):
    def __call__(self, rows: Rows, settings: Tensor, variant: str) -> Contrast:
        hidden = torch.stack([rows.hidden, rows.without_passage(reencode=variant == "reencode")])
        z, blind = both = rows.head.project(hidden).float()
        # AdaCAD (Wang et al., 2024) takes α from how much the passage changed.
        alpha = torch.where(settings[0] < 0, jensen_shannon(*both.log_softmax(-1)), settings[0])
        return Contrast(z.lerp(blind, -alpha[:, None]), z, uncertainty(z), WithoutPassage(blind))

    def settings(self, options: Options) -> Sequence[float]:
        return (_ADAPTIVE if options.cad_alpha == "adaptive" else options.cad_alpha,)

    def skip(self, options: Options) -> Skip:
        """(1 + α)·z − α·z̃ is a multiple of (1 − w)·z + w·(−z̃ − z̃), with w = α / (2 + 3α)."""
        alpha = math.log(2) if options.cad_alpha == "adaptive" else options.cad_alpha  # its most
        return Skip(options.cad_skip == "on", weight=alpha / (2 + 3 * alpha))

    def variant(self, options: Options) -> str:
        return options.cad_shadow

    def variants(self) -> Sequence[Options]:
        return [Options(cad_shadow=shadow) for shadow in ("query", "reencode")]

    def is_static(self, variant: str) -> bool:
        return variant == "query"
