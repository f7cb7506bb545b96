"""Self-contrast MoE (Shi et al., 2024): (1 + β)·z − β·z_weak."""

from collections.abc import Sequence

from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Contrast, Method, Rows, uncertainty
from eaacd_vllm.options import Options


class Scmoe(Method):
    def __call__(self, rows: Rows, settings: Tensor, variant: None) -> Contrast:
        z, beta = rows.head.project(rows.hidden), settings[0, :, None]
        return Contrast((1 + beta) * z - beta * rows.weak_logits(), z, uncertainty(z))

    def settings(self, options: Options) -> Sequence[float]:
        return (options.scmoe_beta,)

    def is_static(self, variant: None) -> bool:
        return True

    def check(self, options: Options) -> None:
        if options.scmoe_rank > self.shape.experts:
            raise UserError(
                f"scmoe_rank must be from 1 to this model's {self.shape.experts} experts, "
                f"not {options.scmoe_rank}."
            )
