"""Each expert's final hidden state, from its output, in one pass over [R, K, D].

h_e = γ ∘ rms_norm(r + ρ·(w·E_e + S))        w = output scale × the sum of the routed weights
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch


class Route(NamedTuple):
    """What the router made of each row."""

    logits: Tensor  # [R, K]
    weights: Tensor  # [R, k]
    chosen: Tensor  # [R, k]; NaN logits can yield an id out of range


class Readout(NamedTuple):
    """The model's constants between an expert's output and the LM head."""

    output_scale: float
    residual_scale: float  # ρ
    norm_weight: Tensor  # [D]: γ
    epsilon: float


def expert_states_torch(
    outputs: Tensor, shared: Tensor | None, residual: Tensor, route: Route, readout: Readout
) -> tuple[Tensor, Tensor, Tensor]:
    """The states [R, K, D], the router's softmax [R, K], and whether it chose each expert.

    `outputs` is [R, K, D]; `shared` and `residual` are [R, D]. All is computed in float32, so that
    the small differences between experts survive.
    """
    weight = route.weights.float().sum(-1) * readout.output_scale
    hidden = outputs * weight[:, None, None]
    if shared is not None:
        hidden += shared[:, None]
    hidden = torch.add(residual[:, None], hidden, alpha=readout.residual_scale)
    hidden = F.rms_norm(hidden, hidden.shape[-1:], readout.norm_weight.float(), readout.epsilon)
    experts = torch.arange(outputs.shape[1], device=outputs.device)
    routed = (route.chosen[..., None].long() == experts).any(1)
    return hidden, route.logits.float().softmax(-1), routed


@triton.jit
def _expert_states_kernel(
    outputs: tl.tensor,
    shared: tl.tensor,
    residual: tl.tensor,
    logits: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    norm_weight: tl.tensor,
    out_hidden: tl.tensor,
    out_gates: tl.tensor,
    out_routed: tl.tensor,
    output_scale: float,
    residual_scale: float,
    epsilon: float,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = row * K + expert
    e, d = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D)

    scores = tl.load(logits + row * K + e, e < K, float("-inf")).to(tl.float32)
    p = tl.exp(scores - tl.max(scores, 0))
    tl.store(out_gates + slot, tl.sum(tl.where(e == expert, p, 0.0), 0) / tl.sum(p, 0))
    ids = tl.load(chosen + row * TOP_K + e, e < TOP_K, 0).to(tl.int64)
    tl.store(out_routed + slot, tl.sum(((ids == expert) & (e < TOP_K)).to(tl.int32), 0) > 0)

    weight = tl.sum(tl.load(weights + row * TOP_K + e, e < TOP_K, 0.0).to(tl.float32), 0)
    x = tl.load(outputs + slot * D + d, d < D, 0.0).to(tl.float32) * (weight * output_scale)
    if shared is not None:
        x += tl.load(shared + row * D + d, d < D, 0.0).to(tl.float32)
    x = tl.load(residual + row * D + d, d < D, 0.0).to(tl.float32) + residual_scale * x
    x /= tl.sqrt(tl.sum(x * x, 0) / D + epsilon)
    gamma = tl.load(norm_weight + d, d < D, 0.0).to(tl.float32)
    tl.store(out_hidden + slot * D + d, x * gamma, d < D)


def expert_states_triton(
    outputs: Tensor, shared: Tensor | None, residual: Tensor, route: Route, readout: Readout
) -> tuple[Tensor, Tensor, Tensor]:
    rows, experts, size = outputs.shape
    hidden = outputs.new_empty(outputs.shape, dtype=torch.float32)
    gates = hidden.new_empty((rows, experts))
    routed = hidden.new_empty((rows, experts), dtype=torch.bool)
    _expert_states_kernel[(rows, experts)](
        outputs.contiguous(), None if shared is None else shared.contiguous(),
        residual.contiguous(), *(part.contiguous() for part in route), readout.norm_weight,
        hidden, gates, routed, float(readout.output_scale), float(readout.residual_scale),
        readout.epsilon, experts, route.chosen.shape[1], size,
        triton.next_power_of_2(experts), triton.next_power_of_2(size),
    )  # fmt: skip
    return hidden, gates, routed


expert_states = dispatch(expert_states_triton, expert_states_torch)
