"""The routed experts."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage

from eaacd_vllm.cpu.matmul import can_pack, expert_linear, pack, packed_linear
from eaacd_vllm.cpu.registry import op

# vLLM passes one tensor for all of a layer's experts, which packed weights cannot be part of.
# It gets a stand-in, by whose storage we find them.
_PACKED: WeakKeyDictionary[UntypedStorage, list[Tensor]] = WeakKeyDictionary()
_QUICKEST_ROWS = 4  # oneDNN streams a weight from memory a sixth faster for four rows than for one


@op("out")
def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    if can_pack(weight):
        # One NaN in the weight's shape takes no memory, and cannot be read by mistake.
        out.set_(weight.new_full((1,), math.nan).untyped_storage(), 0, weight.shape, (0, 0, 0))
        _PACKED[out.untyped_storage()] = [pack(expert) for expert in weight]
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
    if activation != "silu" or gate_up_bias is not None or down_bias is not None:
        raise NotImplementedError("The CPU platform has SiLU experts without biases only.")
    if len(x) == 1 and x.dtype == torch.bfloat16:
        # Beside products this quick, sorting and scattering would be a tenth of the time.
        used = experts.tolist()[0]
        rows = _QUICKEST_ROWS if gate_up.untyped_storage() in _PACKED else 1
        hidden = _swiglu(_project(gate_up, used, [torch.cat([x] * rows)] * len(used)))
        y = _project(down, used, hidden.split_with_sizes([rows] * len(used)))[::rows].float()
        out.copy_(y.sum(0) if skip_weighting else weights @ y)
        return

    # Sorted by expert, each one's tokens are a slice, and its weights are read once.
    chosen, order = experts.flatten().sort(stable=True)
    used, counts = (t.tolist() for t in chosen.unique_consecutive(return_counts=True))
    tokens = order // experts.shape[1]
    hidden = _swiglu(_project(gate_up, used, x.index_select(0, tokens).split_with_sizes(counts)))
    y = _project(down, used, hidden.split_with_sizes(counts)).float()
    if not skip_weighting:
        y *= weights.flatten()[order, None]
    out.copy_(torch.zeros(x.shape, dtype=torch.float32).index_add_(0, tokens, y))


def _project(weight: Tensor, used: list[int], inputs: Sequence[Tensor]) -> Tensor:
    """Each of `inputs` through its expert in `used`, concatenated."""
    pairs = zip(inputs, used, strict=True)
    if packed := _PACKED.get(weight.untyped_storage()):
        return torch.cat([packed_linear(rows, packed[expert]) for rows, expert in pairs])
    return torch.cat([expert_linear(rows, weight[expert]) for rows, expert in pairs])


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up
