"""Products with the model's weights, which take most of a step.

With few rows, PyTorch's bfloat16 product is slow: it re-blocks the weight on every call. Packed
once into oneDNN's own layout, the weight is only read.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TYPICAL_ROWS = 32  # oneDNN chooses the layout for these; any number of rows can use it
_FEW_ROWS = 8  # for each weight; with more, MKL and oneDNN catch up with `few_rows`
_FEWEST_WEIGHTS = 2**23  # a smaller model would not repay the seconds that Numba compiles for


def can_pack(weight: Tensor) -> bool:
    return (
        weight.dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def pack(weight: Tensor) -> Tensor:
    """An opaque copy of a weight [out, in], for `packed_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def packed_linear(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With few rows and a weight as tall as an LM head, oneDNN is twice as fast as MKL."""
    if bias is None and x.ndim == 2 and has_few_rows(x, weight[None], 1):
        return _few_rows(x, weight[None], [0], [len(x)])
    if weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return packed_linear(x, weight, bias)  # it takes a plain weight too
    return F.linear(x, weight, bias)


def experts_linear(x: Tensor, weights: Tensor, used: list[int], counts: list[int]) -> Tensor:
    """The next `counts[i]` rows of `x` through the expert `used[i]`."""
    if has_few_rows(x, weights, len(used)):
        return _few_rows(x, weights, used, counts)
    pairs = zip(x.split_with_sizes(counts), used, strict=True)
    return torch.cat([F.linear(rows, weights[expert]) for rows, expert in pairs])


def has_few_rows(x: Tensor, weights: Tensor, used: int) -> bool:
    """Whether each of the `used` weights meets more than one row on average, but only a few."""
    is_large = weights.numel() >= _FEWEST_WEIGHTS and weights.is_contiguous()
    return is_large and weights.dtype == torch.float32 and used < len(x) <= _FEW_ROWS * used


def _few_rows(*arguments: Any) -> Tensor:
    from eaacd_vllm.cpu.few_rows import few_rows_linear  # Numba is slow to import

    return few_rows_linear(*arguments)


def prepare_linear(layer: Any, remove_weight: bool) -> None:
    """Give a loaded layer its `cpu_linear`. vLLM has only an LM head keep its plain weight."""
    from vllm.config import CompilationMode, get_current_vllm_config

    weight, is_head = layer.weight, not remove_weight
    layer.cpu_linear = head_linear if is_head else F.linear
    if weight.is_meta or weight.ndim != 2 or not can_pack(weight):
        return
    if not is_head and get_current_vllm_config().compilation_config.mode != CompilationMode.NONE:
        return  # Dynamo cannot trace an opaque tensor
    packed = pack(weight)
    layer.cpu_linear = lambda x, _, bias: packed_linear(x, packed, bias)
    if remove_weight:
        layer.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
