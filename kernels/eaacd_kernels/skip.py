"""Finds the rows that need no contrast, from their plain logits alone.

A contrast that moves token v's logit against the top token a's by at most d_av keeps a on top if

    (1 − λ)·(z_a − z_v) > λ·d_av        for every other v, with d_av = ‖(W_a − W_v)∘g‖

At temperature T the sample is argmax(logits / T + noise). It is a, from the contrast and from z
alike, if that also holds with T·max(0, noise_v − noise_a) taken off the left side. The row is then
certain too, so top-k, top-p and min-p keep a. For unflattened logits, T is scaled as they are.

Nearly every v is settled by d_av ≤ n_a + n_v, with no read of W. Only the rivals left need d_av.

The contrast would round z its own way, so the gap is taken smaller, and λ larger, by
`_slack` × max(|z_a|, 1): two units in the last place of the logits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch
from eaacd_kernels.contrast import LEAST_DIVISOR
from eaacd_kernels.scores import softmax_summary

MOST_RIVALS = 512  # a row with more is hardly ever certain
_BLOCK_V, _BLOCK_N, _BLOCK_D = 8192, 32, 256
_LAMBDA_ERROR = 1e-5  # of a float32 entropy near 0
_NOISE_ERROR = 1e-4  # of the sampler's float32 sum of a logit and its noise


def _slack(dtype: torch.dtype) -> float:
    return 2 * max(torch.finfo(dtype).eps, 1e-4)  # float32 loses more in the sum than at its end


class SkipBound(NamedTuple):
    """How far any contrast could move each token's logit."""

    tokens: Tensor  # [V]: n_v
    weight: Tensor | None  # [V, D]: W, or None to make do with n_v
    gains: Tensor  # [D], float32: g


class Sampling(NamedTuple):
    noise: Tensor  # [R, V], float32 and contiguous
    temperature: Tensor  # [R]
    unflattened: Tensor  # [R]: above 0 where the contrast is divided by 1 − λ


def skippable_torch(
    logits: Tensor,
    places: Tensor,
    exact: Tensor,
    below: Tensor,
    fixed: Tensor,
    bound: SkipBound,
    sampling: Sampling | None = None,
) -> Tensor:
    """[R]: λ for each row `places` [R] of `logits` [N, V] that can skip, and −1 for the others.

    A row can if its λ is under `below` [R], or if `exact` [R] is set and its top token is certain.
    Where `fixed` [R] is above 0, it takes the place of λ in the bound. With `sampling`, that token
    must also be certain to be sampled.
    """
    z = logits[places].float()
    weight = torch.special.entr(z.softmax(-1)).sum(-1, keepdim=True) / math.log(z.shape[-1])
    top, best = z.max(-1, keepdim=True)
    slack = _slack(logits.dtype) * top.abs().clamp(min=1)
    share = fixed[:, None].where(fixed[:, None] > 0, weight)
    most = (share * (1 + slack) + _LAMBDA_ERROR).clamp(max=1)
    lead, loose = (1 - most) * (top - slack - z), bound.tokens[best] + bound.tokens
    if sampling is not None:
        noise, temperature, unflattened = sampling
        least = (share * (1 - slack) - _LAMBDA_ERROR).clamp(min=0) * (unflattened[:, None] > 0)
        heat = temperature[:, None] * (1 - least).clamp(min=LEAST_DIVISOR)
        lead -= heat * (noise - noise.gather(1, best) + _NOISE_ERROR).clamp(min=0)
    rivals = ~(lead > most * loose).scatter_(-1, best, True)
    if bound.weight is not None:
        few = (rivals.sum(-1) <= MOST_RIVALS) & (exact > 0)
        for row in few.nonzero()[:, 0].tolist():
            v = rivals[row].nonzero()[:, 0]
            apart = (bound.weight[v].float() - bound.weight[best[row]]) * bound.gains
            tight = apart.norm(dim=-1) + _slack(logits.dtype) * loose[row, v]
            rivals[row, v] = ~(lead[row, v] > most[row] * tight)
    certain = ~rivals.any(-1)
    return weight[:, 0].where((weight[:, 0] < below) | (certain & (exact > 0)), -1)


@triton.jit
def _skippable_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    exact: tl.tensor,
    below: tl.tensor,
    fixed: tl.tensor,
    reach: tl.tensor,
    head: tl.tensor,
    gains: tl.tensor,
    noise: tl.tensor,
    temperature: tl.tensor,
    unflattened: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    vocab: int,
    log_vocab: float,
    relative_slack: float,
    lambda_error: float,
    noise_error: float,
    least_divisor: float,
    D: tl.constexpr,
    MOST_RIVALS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += tl.load(places + row).to(tl.int64) * row_stride

    top, best, _, entropy = softmax_summary(logits, vocab, BLOCK_V)
    weight, given = entropy / log_vocab, tl.load(fixed + row)

    slack = relative_slack * tl.maximum(tl.abs(top), 1.0)
    share = tl.where(given > 0, given, weight)
    most = tl.minimum(share * (1 + slack) + lambda_error, 1.0)
    if noise is not None:
        least = tl.maximum(share * (1 - slack) - lambda_error, 0.0)
        least = tl.where(tl.load(unflattened + row) > 0, least, 0.0)
        heat = tl.load(temperature + row) * tl.maximum(1 - least, least_divisor)
        noise += row.to(tl.int64) * vocab
        own_noise = tl.load(noise + best) - noise_error
    own_reach = tl.load(reach + best)
    listed += row * MOST_RIVALS
    rivals = 0
    for start in range(0, vocab, BLOCK_V):
        token = start + tl.arange(0, BLOCK_V)
        other = (token < vocab) & (token != best)
        z = tl.load(logits + token, token < vocab, 0.0).to(tl.float32)
        bound = most * (own_reach + tl.load(reach + token, token < vocab, 0.0))
        margin = (1 - most) * (top - slack - z)
        if noise is not None:
            margin -= heat * tl.maximum(tl.load(noise + token, token < vocab, 0.0) - own_noise, 0.0)
        rival = (other & ~(margin > bound)).to(tl.int32)
        found = tl.sum(rival, 0)
        if (found > 0) & (rivals + found <= MOST_RIVALS):
            tl.store(listed + rivals + tl.cumsum(rival, 0) - 1, token, rival > 0)
        rivals += found

    if head is not None:
        tl.debug_barrier()  # other threads wrote the list
        count = tl.where((rivals <= MOST_RIVALS) & (tl.load(exact + row) > 0), rivals, 0)
        for first in range(0, count, BLOCK_N):
            real = first + tl.arange(0, BLOCK_N) < count
            v = tl.load(listed + first + tl.arange(0, BLOCK_N), real, 0).to(tl.int64)
            square = tl.zeros([BLOCK_N], tl.float32)
            for column in range(0, D, BLOCK_D):
                d = column + tl.arange(0, BLOCK_D)
                own = tl.load(head + tl.cast(best, tl.int64) * D + d, d < D, 0.0).to(tl.float32)
                theirs = tl.load(head + v[:, None] * D + d[None, :], d[None, :] < D, 0.0)
                apart = (theirs.to(tl.float32) - own[None, :]) * tl.load(gains + d, d < D, 0.0)
                square += tl.sum(apart * apart, 1)
            tight = tl.sqrt(square) + relative_slack * (own_reach + tl.load(reach + v))
            lead = (1 - most) * (top - slack - tl.load(logits + v).to(tl.float32))
            if noise is not None:
                lead -= heat * tl.maximum(tl.load(noise + v) - own_noise, 0.0)
            rivals -= tl.sum((real & (lead > most * tight)).to(tl.int32), 0)

    skips = (weight < tl.load(below + row)) | ((rivals == 0) & (tl.load(exact + row) > 0))
    tl.store(out + row, tl.where(skips, weight, -1.0))


def skippable_triton(
    logits: Tensor,
    places: Tensor,
    exact: Tensor,
    below: Tensor,
    fixed: Tensor,
    bound: SkipBound,
    sampling: Sampling | None = None,
) -> Tensor:
    vocab = logits.shape[1]
    out = bound.tokens.new_empty(len(places))
    listed = out.new_empty((len(places), MOST_RIVALS), dtype=torch.int32)
    _skippable_kernel[(len(places),)](
        logits, places, exact, below, fixed, *bound, *(sampling or (None,) * 3), listed, out,
        logits.stride(0), vocab, math.log(vocab), _slack(logits.dtype), _LAMBDA_ERROR,
        _NOISE_ERROR, LEAST_DIVISOR, len(bound.gains), MOST_RIVALS,
        min(_BLOCK_V, triton.next_power_of_2(vocab)), _BLOCK_N, _BLOCK_D, num_warps=16,
    )  # fmt: skip
    return out


skippable = dispatch(skippable_triton, skippable_torch)
