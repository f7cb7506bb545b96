"""Expert-aware adaptive contrast decoding. The step numbers are those of docs/method.md."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eaacd_kernels import contrast
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Contrast, Decision, Method, Rows
from eaacd_vllm.methods.eaacd.groups import find_groups
from eaacd_vllm.methods.eaacd.mask import find_mask
from eaacd_vllm.methods.eaacd.settings import Settings
from eaacd_vllm.options import Options


class Variant(NamedTuple):
    shadow: str
    width: int  # groups to project: the most that any row of the call has


class Eaacd(Method):
    def __call__(self, rows: Rows, settings: Tensor, variant: Variant) -> Contrast:
        options = Settings(*settings)

        # 1. Expert logits, kept as the hidden states that would project to them.
        experts = rows.experts()

        # 2 to 4. Groups, confidence and reliability.
        group, reliability, used_entropies = find_groups(rows.head, experts, options)
        numbers = torch.arange(variant.width, device=group.device)
        members = (group[:, None, :] == numbers[:, None]).float()  # [R, M, K]
        means = members / members.sum(-1, keepdim=True).clamp(min=1)

        # 5. High logits.
        gates = experts.gates[:, None, :] * members[:, :1]
        gates = torch.where(options.raw_gates[:, None, None] > 0, gates, _shares(gates, means))
        high = gates @ experts.hidden  # [R, 1, D]

        # 6, 7. Mask and shadow.
        mask, shadow = group.new_zeros((len(group), 0), dtype=torch.bool), None
        if variant.shadow != "none":
            weights, window = rows.attention()
            mask = find_mask(weights, rows.positions, window, options)
            shadow = rows.shadow(mask, reencode=variant.shadow == "reencode")

        # 8, 9. Low logits and the result: M + 2 projections, in one pass over the head.
        centre = means[:, :1] @ experts.hidden
        low = means[:, 1:] @ (experts.hidden if shadow is None else shadow)
        mixed = torch.cat([rows.hidden[:, None].float(), centre, high - centre, low - centre], 1)
        projected = rows.head.project(mixed)
        logits, uncertainty, penalties = contrast(projected, group.amax(-1))

        decision = Decision(group, reliability, penalties, mask, used_entropies)
        return Contrast(logits, projected[:, 0], uncertainty, decision)

    def settings(self, options: Options) -> Sequence[float]:
        return Settings.row(options)

    def variant(self, options: Options) -> Variant:
        # Two widths bound the number of graphs, and the server's default pays for no extra group.
        usual = self.server.defaults.eaacd_groups
        width = usual if options.eaacd_groups <= usual else self.server.startup.max_groups
        return Variant(options.eaacd_shadow, min(width, self.shape.experts))

    def variants(self) -> Sequence[Options]:
        return [
            Options(eaacd_shadow=shadow, eaacd_groups=groups)
            for groups in (self.server.startup.max_groups, self.server.defaults.eaacd_groups)
            for shadow in ("query", "none", "reencode")
        ]

    def is_static(self, variant: Variant) -> bool:
        return variant.shadow != "reencode"

    def check(self, options: Options) -> None:
        if options.eaacd_experts == "routed" and self.shape.top_k == 1:
            raise UserError("eaacd_experts must be all here: this model routes to a single expert.")


def _shares(gates: Tensor, means: Tensor) -> Tensor:
    """Gates renormalised inside the high group; equal, should all of them underflow."""
    total = gates.sum(-1, keepdim=True)
    return torch.where(total > 0, gates / total, means[:, :1])
