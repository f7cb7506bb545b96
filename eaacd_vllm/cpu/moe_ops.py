"""The routed experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eaacd_vllm.cpu.registry import op
from eaacd_vllm.cpu.weights import product


@op
def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.data = weight.contiguous()  # `product` needs no other layout


@op
def cpu_fused_moe(out: Tensor, *arguments: Any) -> None:
    out.copy_(_experts(*arguments[:-1]))  # the last names an instruction set


def run_experts(
    stock: Any,
    method: Any,
    layer: Any,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    **more: Any,
) -> Tensor:
    """On one rank, vLLM's ten layers of calls around `cpu_fused_moe` only take time."""
    if layer.expert_map is not None or method.moe.dp_size > 1 or layer.apply_router_weight_on_input:
        return stock(method, layer, x, topk_weights, topk_ids, **more)
    up, down = (layer.w13_bias, layer.w2_bias) if method.moe.has_bias else (None, None)
    route = topk_weights, topk_ids, False, layer.activation.value
    return _experts(x, layer.w13_weight, layer.w2_weight, up, down, *route).to(x.dtype)


def honour_expert_map(
    apply: Any, self: Any, *, topk_ids: Tensor, topk_weights: Tensor, **more: Any
) -> None:
    """vLLM's CPU experts take every id for one of their own, also under expert parallelism."""
    if (expert_map := more["expert_map"]) is not None:
        local = expert_map[topk_ids]  # -1 for another rank's
        topk_ids, topk_weights = local.clamp(min=0), topk_weights * (local >= 0)
    apply(self, topk_ids=topk_ids, topk_weights=topk_weights, **more)


def _experts(
    x: Tensor,  # [T, D]
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gates: Tensor,  # [T, k]
    chosen: Tensor,  # [T, k]
    skip_weighting: bool,
    activation: str,
) -> Tensor:
    if (activate := _ACTIVATIONS.get(activation)) is None:
        raise NotImplementedError(f"The CPU platform has no experts with {activation}.")
    y = product(x, gate_up, chosen)  # [T, k, 2 × inner]
    hidden = activate(y if gate_up_bias is None else y + gate_up_bias[chosen])
    y = product(hidden.to(x.dtype), down, chosen)  # [T, k, D]
    y = y if down_bias is None else y + down_bias[chosen]
    return y.sum(1) if skip_weighting else torch.bmm(gates.unsqueeze(1), y).squeeze(1)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def _clamped_swiglu(x: Tensor) -> Tensor:
    """gpt-oss's, with the constants that vLLM's kernels fix. Its gates and values alternate."""
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_ACTIVATIONS = {"silu": _swiglu, "swigluoai": _clamped_swiglu}
