"""Triton kernels, each beside its PyTorch twin.

A public function `name` runs `name_triton` on a GPU or under Triton's interpreter, and
`name_torch` elsewhere. The Triton paths never wait for the device, so CUDA graphs can hold them.

Shapes: R rows, K experts, D hidden size, V vocabulary, H query heads, G KV heads, S head size,
L positions.
"""

from eaacd_kernels.attention_weights import attention_weights
from eaacd_kernels.backend import uses_triton
from eaacd_kernels.cluster import cluster
from eaacd_kernels.contrast import contrast
from eaacd_kernels.entropy import expert_entropy, merge_entropy
from eaacd_kernels.geometry import geometry
from eaacd_kernels.mask import heavy_positions
from eaacd_kernels.masked_attention import masked_attention
from eaacd_kernels.mix import mix_experts
from eaacd_kernels.paged import PagedKV
from eaacd_kernels.reliability import reliability
from eaacd_kernels.scores import token_scores
from eaacd_kernels.skip import Sampling, SkipBound, skippable
from eaacd_kernels.states import Readout, Route, expert_states
from eaacd_kernels.tally import tally

__all__ = [
    "PagedKV",
    "Readout",
    "Route",
    "Sampling",
    "SkipBound",
    "attention_weights",
    "cluster",
    "contrast",
    "expert_entropy",
    "expert_states",
    "geometry",
    "heavy_positions",
    "masked_attention",
    "merge_entropy",
    "mix_experts",
    "reliability",
    "skippable",
    "tally",
    "token_scores",
    "uses_triton",
]
