"""Experts' products with single rows, read straight from weights that oneDNN has packed.

A decode step of one request has hundreds of these, and a call to oneDNN takes about as long to set
up as to read its weight.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.cpu.compiled import compiled, in_parts
from eaacd_vllm.cpu.matmul import packed_linear

# The layout is [outputs / _WIDTH, inputs / 2, _WIDTH] words, each with the weights of two inputs.
_WIDTH = 64


@intrinsic
def _words_at(_: Any, address: Any) -> Any:
    words = numba.types.CPointer(numba.types.uint32)
    return words(address), lambda cx, ir, _, args: ir.inttoptr(args[0], cx.get_value_type(words))


@compiled
def _multiply(addresses: NDArray, x: NDArray, out: NDArray, part: int, parts: int) -> None:
    """`x` is [rows, inputs / 2, 2], and `out` [rows, outputs / _WIDTH, _WIDTH], all zeros."""
    rows, blocks, _ = out.shape
    for job in range(rows * blocks * part // parts, rows * blocks * (part + 1) // parts):
        row, block = divmod(job, blocks)
        weight = numba.carray(_words_at(addresses[row]), (blocks, x.shape[1], _WIDTH))[block]
        total = out[row, block]
        for pair in range(x.shape[1]):
            even, odd = x[row, pair, 0], x[row, pair, 1]
            for i in range(_WIDTH):
                low, high = (
                    np.uint32(weight[pair, i] << 16),
                    np.uint32(weight[pair, i] & 0xFFFF0000),
                )
                total[i] += even * low.view(np.float32) + odd * high.view(np.float32)


def lone_rows(x: Tensor, packed: Sequence[Tensor]) -> Tensor:
    """Each row of `x`, or its only one, by its own weight. In float32."""
    outputs, inputs = packed[0].shape
    addresses = np.array([torch.ops.mkldnn.data_ptr(weight) for weight in packed])
    pairs = x.float().expand(len(packed), inputs).contiguous().numpy().reshape(len(packed), -1, 2)
    out = np.zeros((len(packed), outputs // _WIDTH, _WIDTH), np.float32)
    in_parts(_multiply, torch.get_num_threads(), addresses, pairs, out)
    return torch.from_numpy(out.reshape(len(packed), outputs))


def suits(packed: Tensor) -> bool:
    """oneDNN may choose another layout, for another CPU or shape."""
    outputs, inputs = packed.shape
    if outputs % _WIDTH or inputs % 2:
        return False
    x = torch.arange(inputs)[None].sin().bfloat16()
    theirs = packed_linear(x, packed).float()
    return bool((lone_rows(x, [packed]) - theirs).norm() < 0.01 * theirs.norm())
