"""Keeps a bfloat16 checkpoint's matrices as they are stored, and multiplies by them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eaacd_vllm.cpu.matmul import MULTIPLIES_BFLOAT16, STEP, multiply
from eaacd_vllm.cpu.registry import as_array


def load_as_stored(
    stock: Any, loader: Any, model_config: Any, model: nn.Module
) -> Iterator[tuple[str, Tensor]]:
    """A float32 model's matrices are bfloat16 for as long as all those of its checkpoint are."""
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    is_reload = any(getattr(layer, "cpu_linear", None) for layer in model.modules())
    matrices = [
        weight
        for layer in ([] if is_reload else model.modules())
        for name, weight in layer.named_parameters(recurse=False)
        if name in ("w13_weight", "w2_weight")
        or (isinstance(layer, ColumnParallelLinear | RowParallelLinear) and weight.ndim == 2)
        if weight.dtype == torch.float32 and not hasattr(layer, "_cpu_skip_gemm_dispatch")
    ]
    for weight in matrices:
        weight.data = torch.empty_like(weight, dtype=torch.bfloat16)
    for name, tensor in stock(loader, model_config, model):
        while matrices and tensor.ndim > 1 and tensor.dtype != torch.bfloat16:
            weight = matrices.pop()
            weight.data = weight.float()
        yield name, tensor


def multiply_as_stored(_stock: Any, layer: Any, remove_weight: bool) -> None:
    """Gives a loaded layer its `cpu_linear`. vLLM has only an LM head keep its weight."""
    weight, dtype = layer.weight.data, layer.params_dtype
    if weight.is_meta or weight.ndim != 2 or weight.shape[1] % STEP:
        layer.weight.data, layer.cpu_linear = weight.to(dtype), F.linear
        return
    if remove_weight and weight.dtype != dtype:  # some layers round their input to this one's dtype
        layer.weight = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    elif dtype == torch.float32 and (narrow := weight.bfloat16()).float().equal(weight):
        weight = narrow
    weights = weight.contiguous()[None]

    def linear(x: Tensor, _stand_in: Tensor, bias: Tensor | None) -> Tensor:
        out = product(x, weights, None)
        return (out if bias is None else out + bias).to(x.dtype)

    layer.cpu_linear = linear


def product(x: Tensor, weights: Tensor, chosen: Tensor | None) -> Tensor:
    """Each row of `x` by its `chosen` [T, k] of `weights` [E, out, in], or by the only one.

    `x` has a row for each token, or for each token's choice. The result is float32.
    """
    rows = x.shape[:-1] if chosen is None else chosen.shape
    out = torch.empty(*rows, weights.shape[1], dtype=torch.float32)
    (_traceable if torch.compiler.is_compiling() else _product)(out, x, weights, chosen)
    return out


def _product(out: Tensor, x: Tensor, weights: Tensor, chosen: Tensor | None) -> None:
    if not (MULTIPLIES_BFLOAT16 and x.dtype == weights.dtype == torch.bfloat16):
        x = x.float()
    _, outputs, inputs = weights.shape
    rows = as_array(x.contiguous()).reshape(-1, inputs)
    routes = np.zeros(len(rows), np.int32) if chosen is None else chosen.numpy().ravel()
    if len(rows):
        multiply(rows, as_array(weights), routes, out.numpy().reshape(-1, outputs))


_traceable = torch.library.custom_op("eaacd::product", _product, mutates_args=["out"])
