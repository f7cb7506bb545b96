"""The grouped contrast, from a few projections of mixed hidden states.

`projected` is [R, 3 + J, V]: z, c, p_r − c, then c_j − c for each of J low groups. The centroids
are close to each other, so their differences survive bfloat16 where they themselves would not.

    G_j = KL(softmax(c) ‖ softmax(c_j)) = lse(c_j) − lse(c) − E_c[c_j − c]
    λ = entropy(softmax(z)) / ln V
    logits = (1 − λ)·z + λ·(p_r − Σ (G_j / ΣG)·c_j)

Unflattened logits are those divided by max(1 − λ, `LEAST_DIVISOR`).
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

LEAST_DIVISOR = 0.01
_BLOCK_V = 2048


class Contrasted(NamedTuple):
    logits: Tensor  # [R, V], float32
    uncertainty: Tensor  # [R]: λ
    penalties: Tensor  # [R, J]: G_j, 0 past a row's own groups


def contrast_torch(
    projected: Tensor, low_groups: Tensor, min_lambda: Tensor, unflatten: Tensor
) -> Contrasted:
    """Contrast each row with its first `low_groups` [R] low groups.

    A row whose λ is under its `min_lambda` [R] keeps z. One whose `unflatten` [R] is above 0 gets
    unflattened logits.
    """
    z, high, routed = projected[:, :3].float().unbind(1)
    low = projected[:, 3:].float()
    real = torch.arange(low.shape[1], device=low.device) < low_groups[:, None]

    log_p, log_high = z.log_softmax(-1), high.log_softmax(-1)[:, None]
    uncertainty = -(log_p.exp() * log_p).sum(-1) / math.log(z.shape[-1])
    divergence = (log_high.exp() * (log_high - (log_high + low).log_softmax(-1))).sum(-1)
    penalties = divergence.clamp(min=0) * real
    shares = torch.where(penalties.sum(-1, keepdim=True) > 0, penalties, real.float())
    shares = shares / shares.sum(-1, keepdim=True).clamp(min=1e-30)
    weight = uncertainty * (uncertainty >= min_lambda)
    logits = torch.lerp(z, routed - (shares[:, None] @ low)[:, 0], weight[:, None])
    logits /= (1 - weight * (unflatten > 0)).clamp(min=LEAST_DIVISOR)[:, None]
    return Contrasted(logits, uncertainty, penalties)


@triton.jit
def _softmax(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The softmax and log-sum-exp along the first axis."""
    top = tl.max(x, 0)
    p = tl.exp(x - top)
    mass = tl.sum(p, 0)
    return p / mass, top + tl.log(mass)


@triton.jit
def _contrast_summary_kernel(
    projected: tl.tensor,
    summaries: tl.tensor,
    row_stride: int,
    slot_stride: int,
    vocab: int,
    J: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Per vocabulary tile: (lse(z), E_z[z]), (lse(c), unused), then (lse(c_j), E_c[c_j − c])."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = token < vocab
    source = projected + row * row_stride + token
    out = summaries + (row * tl.num_programs(1) + tile) * (J + 2) * 2

    z = tl.load(source, inside, 0.0).to(tl.float32)
    p, log_mass = _softmax(tl.where(inside, z, float("-inf")))
    tl.store(out, log_mass)
    tl.store(out + 1, tl.sum(p * z, 0))

    high = tl.load(source + slot_stride, inside, 0.0).to(tl.float32)
    high = tl.where(inside, high, float("-inf"))
    p, log_mass = _softmax(high)
    tl.store(out + 2, log_mass)
    for j in tl.static_range(J):
        low = tl.load(source + (3 + j) * slot_stride, inside, 0.0).to(tl.float32)
        _, log_mass = _softmax(high + low)
        tl.store(out + 4 + 2 * j, log_mass)
        tl.store(out + 5 + 2 * j, tl.sum(p * low, 0))


@triton.jit
def _contrast_kernel(
    projected: tl.tensor,
    summaries: tl.tensor,
    low_groups: tl.tensor,
    min_lambda: tl.tensor,
    unflatten: tl.tensor,
    logits: tl.tensor,
    out_uncertainty: tl.tensor,
    out_penalties: tl.tensor,
    row_stride: int,
    slot_stride: int,
    vocab: int,
    log_vocab: float,
    least_divisor: float,
    J: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """Each program merges its row's summaries again: cheaper than a launch in between."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tiles = tl.arange(0, BLOCK_TILES)
    used = tiles < tl.num_programs(1)
    summary = summaries + (row * tl.num_programs(1) + tiles) * (J + 2) * 2
    token = tile * BLOCK_V + tl.arange(0, BLOCK_V)
    inside = token < vocab
    source = projected + row * row_stride + token
    groups = tl.load(low_groups + row)

    share, log_mass = _softmax(tl.load(summary, used, float("-inf")))
    entropy = log_mass - tl.sum(share * tl.load(summary + 1, used, 0.0), 0)
    uncertainty = tl.maximum(entropy, 0.0) / log_vocab
    tl.store(out_uncertainty + row, uncertainty, tile == 0)
    uncertainty = tl.where(uncertainty < tl.load(min_lambda + row), 0.0, uncertainty)

    share, high_mass = _softmax(tl.load(summary + 2, used, float("-inf")))
    weighted = tl.zeros([BLOCK_V], tl.float32)
    unweighted = tl.zeros([BLOCK_V], tl.float32)
    total = 0.0
    for j in tl.static_range(J):
        _, low_mass = _softmax(tl.load(summary + 4 + 2 * j, used, float("-inf")))
        expected = tl.sum(share * tl.load(summary + 5 + 2 * j, used, 0.0), 0)
        penalty = tl.where(j < groups, tl.maximum(low_mass - high_mass - expected, 0.0), 0.0)
        tl.store(out_penalties + row * J + j, penalty, tile == 0)
        low = tl.load(source + (3 + j) * slot_stride, inside & (j < groups), 0.0).to(tl.float32)
        weighted += penalty * low
        unweighted += low
        total += penalty
    low = tl.where(
        total > 0, weighted / tl.maximum(total, 1e-30), unweighted / tl.maximum(groups, 1)
    )

    z = tl.load(source, inside, 0.0).to(tl.float32)
    routed = tl.load(source + 2 * slot_stride, inside, 0.0).to(tl.float32)
    result = (1 - uncertainty) * z + uncertainty * (routed - low)
    result /= tl.maximum(1 - uncertainty * (tl.load(unflatten + row) > 0), least_divisor)
    tl.store(logits + row * vocab + token, result, inside)


def contrast_triton(
    projected: Tensor, low_groups: Tensor, min_lambda: Tensor, unflatten: Tensor
) -> Contrasted:
    rows, slots, vocab = projected.shape
    tiles, lows = triton.cdiv(vocab, _BLOCK_V), slots - 3
    shape = (projected.stride(0), projected.stride(1), vocab)
    summaries = projected.new_empty((rows, tiles, lows + 2, 2), dtype=torch.float32)
    result = Contrasted(
        summaries.new_empty(rows, vocab),
        summaries.new_empty(rows),
        summaries.new_empty(rows, lows),
    )
    _contrast_summary_kernel[(rows, tiles)](projected, summaries, *shape, lows, _BLOCK_V)
    settings = (x.contiguous() for x in (low_groups, min_lambda, unflatten))
    _contrast_kernel[(rows, tiles)](
        projected, summaries, *settings, *result, *shape, math.log(vocab), LEAST_DIVISOR, lows,
        _BLOCK_V, triton.next_power_of_2(tiles),
    )  # fmt: skip
    return result


contrast = dispatch(contrast_triton, contrast_torch)
