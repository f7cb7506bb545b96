"""The routed experts."""

import math
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage

from eaacd_vllm.cpu.matmul import can_pack, experts_linear, pack, packed_linear
from eaacd_vllm.cpu.registry import op

# vLLM passes one tensor for all of a layer's experts, which packed weights cannot be part of.
# It gets a stand-in, by whose storage we find them.
_PACKED: WeakKeyDictionary[UntypedStorage, list[Tensor]] = WeakKeyDictionary()
_READABLE: WeakSet[UntypedStorage] = WeakSet()  # those of them that `lone_rows` can read
_FEWEST_WEIGHTS = 2**18  # a smaller expert would not repay the seconds that Numba compiles for


@op("out")
def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    if can_pack(weight):
        # One NaN in the weight's shape takes no memory, and cannot be read by mistake.
        out.set_(weight.new_full((1,), math.nan).untyped_storage(), 0, weight.shape, (0, 0, 0))
        _PACKED[out.untyped_storage()] = packed = [pack(expert) for expert in weight]
        if _suits_lone_rows(packed[0]):
            _READABLE.add(out.untyped_storage())
    else:
        out.copy_(weight)


@op("out")
def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    skip_weighting: bool,
    activation: str,
    isa: str,
) -> None:
    if (activate := _ACTIVATIONS.get(activation)) is None:
        raise NotImplementedError(f"The CPU platform has no experts with {activation}.")
    if len(x) == 1 and all(weight.untyped_storage() in _READABLE for weight in (gate_up, down)):
        used = experts.tolist()[0]
        hidden = activate(_project_lone(gate_up, gate_up_bias, used, x))
        y = _project_lone(down, down_bias, used, hidden)
        out.copy_(y.sum(0) if skip_weighting else weights @ y)
        return

    # Sorted by expert, each one's tokens are a slice, and its weights are read once.
    chosen, order = experts.flatten().sort(stable=True)
    used, counts = (t.tolist() for t in chosen.unique_consecutive(return_counts=True))
    tokens = order // experts.shape[1]
    hidden = activate(_project(gate_up, gate_up_bias, used, counts, x.index_select(0, tokens)))
    y = _project(down, down_bias, used, counts, hidden).float()
    if not skip_weighting:
        y *= weights.flatten()[order, None]
    out.copy_(torch.zeros(x.shape, dtype=torch.float32).index_add_(0, tokens, y))


def honour_expert_map(
    apply: Any, self: Any, *, topk_ids: Tensor, topk_weights: Tensor, **more: Any
) -> None:
    """vLLM's CPU experts take every id for one of their own, also under expert parallelism."""
    if (expert_map := more["expert_map"]) is not None:
        local = expert_map[topk_ids]  # -1 for another rank's
        topk_ids, topk_weights = local.clamp(min=0), topk_weights * (local >= 0)
    apply(self, topk_ids=topk_ids, topk_weights=topk_weights, **more)


def _project(
    weight: Tensor, bias: Tensor | None, used: list[int], counts: list[int], x: Tensor
) -> Tensor:
    """The next `counts[i]` rows of `x` through the expert `used[i]`."""
    if packed := _PACKED.get(weight.untyped_storage()):
        pairs = zip(x.split_with_sizes(counts), used, strict=True)
        y = torch.cat([packed_linear(rows, packed[expert]) for rows, expert in pairs])
    else:
        y = experts_linear(x, weight, used, counts)
    return y if bias is None else y + bias[used].repeat_interleave(torch.tensor(counts), dim=0)


def _suits_lone_rows(packed: Tensor) -> bool:
    if packed.numel() < _FEWEST_WEIGHTS:
        return False
    from eaacd_vllm.cpu.lone_rows import suits  # Numba is slow to import

    return suits(packed)


def _project_lone(weight: Tensor, bias: Tensor | None, used: list[int], x: Tensor) -> Tensor:
    from eaacd_vllm.cpu.lone_rows import lone_rows

    packed = _PACKED[weight.untyped_storage()]
    y = lone_rows(x, [packed[expert] for expert in used])
    return y if bias is None else y + bias[used]


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _clamped_swiglu(x: Tensor) -> Tensor:
    """gpt-oss's, with the constants that vLLM's kernels fix. Its gates and values alternate."""
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_ACTIVATIONS = {"silu": _swiglu, "swigluoai": _clamped_swiglu}
