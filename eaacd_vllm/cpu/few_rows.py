"""float32 products of a few rows with large weights, as of a row and its shadow with experts.

MKL and oneDNN take twice as long for two rows as for one. This loop reads each weight once.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.cpu.compiled import compiled, in_parts

_TILE = 4  # outputs that share each read of a row


@compiled
def _multiply(
    x: NDArray, weights: NDArray, used: NDArray, edges: NDArray, out: NDArray, part: int, parts: int
) -> None:
    outputs = out.shape[1]
    tiles = (outputs + _TILE - 1) // _TILE
    for job in range(len(used) * tiles * part // parts, len(used) * tiles * (part + 1) // parts):
        place, tile = divmod(job, tiles)
        first = min(tile * _TILE, outputs - _TILE)  # the last tile may overlap the one before it
        weight = weights[used[place]]
        a, b, c, d = weight[first], weight[first + 1], weight[first + 2], weight[first + 3]
        for index in range(edges[place], edges[place + 1]):
            row = x[index]
            sum_a = sum_b = sum_c = sum_d = np.float32(0)
            for i in range(len(row)):
                sum_a += row[i] * a[i]
                sum_b += row[i] * b[i]
                sum_c += row[i] * c[i]
                sum_d += row[i] * d[i]
            result = out[index]
            result[first], result[first + 1] = sum_a, sum_b
            result[first + 2], result[first + 3] = sum_c, sum_d


def few_rows_linear(x: Tensor, weights: Tensor, used: list[int], counts: list[int]) -> Tensor:
    """`weights` is [E, out, in]. The next `counts[i]` rows of `x` meet `weights[used[i]]`."""
    out = x.new_empty(len(x), weights.shape[1])
    arrays = x.detach().contiguous().numpy(), weights.detach().numpy()
    places = np.array(used), np.cumsum([0, *counts])
    in_parts(_multiply, torch.get_num_threads(), *arrays, *places, out.numpy())
    return out
