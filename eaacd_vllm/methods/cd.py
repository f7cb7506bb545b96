"""Contrastive decoding (Li et al., 2023): log p − log p_amateur."""

from collections.abc import Sequence

from torch import Tensor

from eaacd_vllm.methods.base import Contrast, Method, Rows, uncertainty
from eaacd_vllm.options import Options


class ContrastiveDecoding(Method):
    def __call__(self, rows: Rows, settings: Tensor, variant: None) -> Contrast:
        z = rows.head.project(rows.hidden)
        amateur = rows.weak_logits().float() / settings[0, :, None]
        return Contrast(z.float().log_softmax(-1) - amateur.log_softmax(-1), z, uncertainty(z))

    def settings(self, options: Options) -> Sequence[float]:
        return (options.cd_temperature,)

    def is_static(self, variant: None) -> bool:
        return True
