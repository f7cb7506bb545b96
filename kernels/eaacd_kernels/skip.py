"""Finds the rows that need no contrast, from their plain logits alone.

A contrast that moves token v's logit by at most n_v keeps the top token a if, for every other v,

    (1 − λ)·(z_a − z_v) > λ·(n_a + n_v)

The contrast would round z its own way, so the gap is taken smaller, and λ larger, by
`_slack` × max(|z_a|, 1): two units in the last place of the logits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_BLOCK_V = 8192
_LAMBDA_ERROR = 1e-5  # of a float32 entropy near 0


def _slack(dtype: torch.dtype) -> float:
    return 2 * max(torch.finfo(dtype).eps, 1e-4)  # float32 loses more in the sum than at its end


def skippable_torch(
    logits: Tensor, places: Tensor, exact: Tensor, below: Tensor, reach: Tensor
) -> Tensor:
    """[R]: λ for each row `places` [R] of `logits` [N, V] that can skip, and −1 for the others.

    A row can if its λ is under `below` [R], or if `exact` [R] is set and its top token is certain.
    `reach` [V] holds n_v.
    """
    z = logits[places].float()
    weight = torch.special.entr(z.softmax(-1)).sum(-1, keepdim=True) / math.log(z.shape[-1])
    top, best = z.max(-1, keepdim=True)
    slack = _slack(logits.dtype) * top.abs().clamp(min=1)
    most = (weight * (1 + slack) + _LAMBDA_ERROR).clamp(max=1)
    beaten = (1 - most) * (top - slack - z) > most * (reach[best] + reach)
    certain = beaten.scatter_(-1, best, True).all(-1)
    return weight[:, 0].where((weight[:, 0] < below) | (certain & (exact > 0)), -1)


@triton.jit
def _skippable_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    exact: tl.tensor,
    below: tl.tensor,
    reach: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    vocab: int,
    log_vocab: float,
    relative_slack: float,
    lambda_error: float,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += tl.load(places + row).to(tl.int64) * row_stride

    top, best, mass, moment = -1e30, 0, 0.0, 0.0  # the running sums of `entropy`
    for start in range(0, vocab, BLOCK_V):
        token = start + tl.arange(0, BLOCK_V)
        z = tl.load(logits + token, token < vocab, float("-inf")).to(tl.float32)
        tile_top, tile_best = tl.max(z, 0, return_indices=True)
        best = tl.where(tile_top > top, start + tile_best, best)
        shift = top - tl.maximum(top, tile_top)
        top = tl.maximum(top, tile_top)
        centred = tl.where(token < vocab, z - top, -1e30)
        p = tl.exp(centred)
        moment = tl.exp(shift) * (moment + mass * shift) + tl.sum(p * centred, 0)
        mass = tl.exp(shift) * mass + tl.sum(p, 0)
    weight = (tl.log(mass) - moment / mass) / log_vocab

    slack = relative_slack * tl.maximum(tl.abs(top), 1.0)
    most = tl.minimum(weight * (1 + slack) + lambda_error, 1.0)
    own_reach = tl.load(reach + best)
    rivals = 0
    for start in range(0, vocab, BLOCK_V):
        token = start + tl.arange(0, BLOCK_V)
        other = (token < vocab) & (token != best)
        z = tl.load(logits + token, token < vocab, 0.0).to(tl.float32)
        bound = most * (own_reach + tl.load(reach + token, token < vocab, 0.0))
        rivals += tl.sum((other & ~((1 - most) * (top - slack - z) > bound)).to(tl.int32), 0)

    skips = (weight < tl.load(below + row)) | ((rivals == 0) & (tl.load(exact + row) > 0))
    tl.store(out + row, tl.where(skips, weight, -1.0))


def skippable_triton(
    logits: Tensor, places: Tensor, exact: Tensor, below: Tensor, reach: Tensor
) -> Tensor:
    vocab = logits.shape[1]
    out = reach.new_empty(len(places))
    _skippable_kernel[(len(places),)](
        logits, places, exact, below, reach, out, logits.stride(0), vocab, math.log(vocab),
        _slack(logits.dtype), _LAMBDA_ERROR, min(_BLOCK_V, triton.next_power_of_2(vocab)),
        num_warps=16,
    )  # fmt: skip
    return out


skippable = dispatch(skippable_triton, skippable_torch)
