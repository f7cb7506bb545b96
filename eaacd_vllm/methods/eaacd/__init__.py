"""Expert-aware adaptive contrast decoding. Steps are numbered as in docs/reference/methods.md."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eaacd_kernels import contrast, mix_experts
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Contrast, Decision, Method, Rows, Skip
from eaacd_vllm.methods.eaacd.groups import find_groups
from eaacd_vllm.methods.eaacd.mask import find_mask
from eaacd_vllm.methods.eaacd.settings import Settings
from eaacd_vllm.options import Options


class Variant(NamedTuple):
    shadow: str
    width: int  # groups to project: the most that any row of the call has


class Eaacd(Method):
    skips_samples = True

    def __call__(self, rows: Rows, settings: Tensor, variant: Variant) -> Contrast:
        options = Settings(*settings)

        # 6, 7. Mask and shadow. They need no groups, and going first lets step 1 share their work.
        mask, shadow = settings.new_empty((settings.shape[1], 0), dtype=torch.bool), None
        if variant.shadow != "none":
            weights, window = rows.attention()
            mask = find_mask(weights, rows.positions, window, options)
            shadow = rows.shadow(mask, reencode=variant.shadow == "reencode")

        # 1. Expert logits, kept as the hidden states that would project to them.
        experts = rows.experts()

        # 2 to 4. Groups, confidence and reliability.
        group, reliability, used_entropies = find_groups(rows.head, experts, options)

        # 5, 8. High and low logits: M + 2 projections, in one pass over the head.
        real, low = experts.hidden, experts.hidden if shadow is None else shadow
        mixed = mix_experts(
            rows.hidden, real, low, group, experts.gates, options.raw_gates, variant.width
        )
        projected = rows.head.project(mixed)

        # 9. The result.
        logits, uncertainty, penalties = contrast(
            projected, group.amax(-1), options.min_lambda, options.unflatten
        )
        decision = Decision(group, reliability, penalties, mask, used_entropies)
        return Contrast(logits, projected[:, 0], uncertainty, decision)

    def when_sampling(self, options: Options) -> Options:
        """The factor 1 − λ flattens the distribution, which harms a sample and not an argmax."""
        if options.eaacd_flatten != "auto":
            return options
        return options.model_copy(update={"eaacd_flatten": "off"})

    def settings(self, options: Options) -> Sequence[float]:
        return Settings.row(options)

    def padding(self, options: Options) -> Sequence[float]:
        return Settings.padding(options)

    def skip(self, options: Options) -> Skip:
        return Skip(options.eaacd_skip == "on", options.eaacd_min_lambda)

    def unflattens(self, options: Options) -> bool:
        return options.eaacd_flatten == "off"

    def variant(self, options: Options) -> Variant:
        # Two widths bound the number of graphs, and the server's default pays for no extra group.
        usual = self.server.defaults.eaacd_groups
        width = usual if options.eaacd_groups <= usual else self.server.startup.max_groups
        return Variant(options.eaacd_shadow, min(width, self.shape.experts))

    def variants(self) -> Sequence[Options]:
        return [
            Options(eaacd_shadow=shadow, eaacd_groups=groups, eaacd_beta=1)  # masks something
            for groups in (self.server.startup.max_groups, self.server.defaults.eaacd_groups)
            for shadow in ("query", "none", "reencode")
        ]

    def is_static(self, variant: Variant) -> bool:
        return variant.shadow != "reencode"

    def check(self, options: Options) -> None:
        if options.eaacd_experts == "routed" and self.shape.top_k == 1:
            raise UserError("eaacd_experts must be all here: this model routes to a single expert.")
