"""Scores the groups, picks the high one, and says whether entropies could change the pick.

    α = σ_H / (σ_H + σ_N)        s_e = α·(max H − H_e) / max H + (1 − α)·N_e / max N
    T_j = a·mean(s_e over group j) + b·|group j| / (K·m)

Entropies that are all zero give α = 0. Real ones give α ≤ ½ ln V / (½ ln V + σ_N) and an entropy
term in [0, 1], and T is linear in both. So a winner at α = 0 that still wins at the bound, with
that term 0 for itself and 1 for its rivals, is *settled*.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch


class Ranking(NamedTuple):
    group: Tensor  # [R, K]: 0 is the high group, then the low ones by lowest expert; -1 is absent
    score: Tensor  # [R, K]: T of the expert's group
    settled: Tensor  # [R]: meaningful when the entropies were all zero


def reliability_torch(
    leader: Tensor,
    norm: Tensor,
    entropy: Tensor | None,
    terms: Tensor,
    vocab: int,
    gates: Tensor | None = None,
) -> Ranking:
    """Rank the groups `leader` [R, K] from `cluster`. `terms` [R, 2] holds a and b, 0 or 1.

    No `entropy` means zeros. In a row with neither term, the half of the experts with the highest
    `gates` [R, K] is the high group, and the rest one low group.
    """
    entropy = torch.zeros_like(norm) if entropy is None else entropy
    present = leader >= 0
    count = present.sum(-1, keepdim=True)
    is_leader = leader == torch.arange(leader.shape[1], device=leader.device)
    together = (leader[:, :, None] == leader[:, None, :]) & present[:, None, :]
    size = together.sum(-1).clamp(min=1)
    confidence, consistency = terms[:, :1], terms[:, 1:]

    def spread(x: Tensor) -> Tensor:
        centred = (x - (x * present).sum(-1, keepdim=True) / count) * present
        return (centred.square().sum(-1, keepdim=True) / count).sqrt()

    def ratio(x: Tensor, y: Tensor) -> Tensor:
        return torch.where(y > 0, x / y, 0.0)

    def group_mean(x: Tensor) -> Tensor:
        return (together * x[:, None, :]).sum(-1) / size

    top_entropy, top_norm = ((x * present).amax(-1, keepdim=True) for x in (entropy, norm))
    sharpness = group_mean(ratio(top_entropy - entropy, top_entropy))
    strength = group_mean(ratio(norm, top_norm))
    share = consistency * size / (count * is_leader.sum(-1, keepdim=True))
    alpha = ratio(spread(entropy), spread(entropy) + spread(norm))
    score = confidence * (alpha * sharpness + (1 - alpha) * strength) + share

    high = score.masked_fill(~present, -math.inf).argmax(-1, keepdim=True)
    in_high = leader == leader.gather(1, high)
    low_number = (is_leader & ~in_high).cumsum(-1).gather(1, leader.clamp(min=0).long())
    group = torch.where(in_high, 0, low_number)
    if gates is not None:
        order = gates.masked_fill(~present, -1).argsort(dim=-1, descending=True, stable=True)
        group = torch.where(confidence + consistency == 0, 2 * order.argsort(-1) >= count, group)
    group = group.masked_fill(~present, -1)

    bound = 0.5 * math.log(vocab) / (0.5 * math.log(vocab) + spread(norm))
    floor = confidence * (1 - bound) * strength + share
    beaten = floor.gather(1, high) > floor + confidence * bound
    settled = (beaten | in_high | ~present).all(-1) | (confidence[:, 0] == 0)
    return Ranking(group.int(), score * present, settled)


@triton.jit
def _spread(x: tl.tensor, present: tl.tensor, count: tl.tensor) -> tl.tensor:
    centred = tl.where(present, x - tl.sum(x, 0) / count, 0.0)
    return tl.sqrt(tl.sum(centred * centred, 0) / count)


@triton.jit
def _ratio(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y > 0, x, 0.0) / tl.where(y > 0, y, 1.0)


@triton.jit
def _reliability_kernel(
    leaders: tl.tensor,
    norms: tl.tensor,
    entropies: tl.tensor,
    terms: tl.tensor,
    gates: tl.tensor,
    out_group: tl.tensor,
    out_score: tl.tensor,
    out_settled: tl.tensor,
    half_log_vocab: float,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    e = tl.arange(0, BLOCK_K)
    leader = tl.load(leaders + row * K + e, e < K, -1)
    present = leader >= 0
    norm = tl.load(norms + row * K + e, present, 0.0)
    entropy = tl.zeros([BLOCK_K], tl.float32)
    if entropies is not None:
        entropy = tl.load(entropies + row * K + e, present, 0.0)
    confidence, consistency = tl.load(terms + row * 2), tl.load(terms + row * 2 + 1)

    count = tl.sum(present.to(tl.float32), 0)
    together = ((leader[:, None] == leader[None, :]) & present[None, :]).to(tl.float32)
    size = tl.maximum(tl.sum(together, 1), 1.0)
    top_entropy = tl.max(entropy, 0)
    sharpness = tl.sum(together * _ratio(top_entropy - entropy, top_entropy)[None, :], 1) / size
    strength = tl.sum(together * _ratio(norm, tl.max(norm, 0))[None, :], 1) / size
    share = consistency * size / (count * tl.sum((leader == e).to(tl.float32), 0))
    sigma_h, sigma_n = _spread(entropy, present, count), _spread(norm, present, count)
    alpha = _ratio(sigma_h, sigma_h + sigma_n)
    score = confidence * (alpha * sharpness + (1 - alpha) * strength) + share

    high = tl.argmax(tl.where(present, score, float("-inf")), 0)
    in_high = leader == tl.sum(tl.where(e == high, leader, 0), 0)
    low_leader = (leader == e) & ~in_high
    low_number = tl.sum((low_leader[None, :] & (e[None, :] <= leader[:, None])).to(tl.int32), 1)
    group = tl.where(in_high, 0, low_number)
    if gates is not None:
        gate = tl.load(gates + row * K + e, present, -1.0)
        tied = (gate[None, :] == gate[:, None]) & (e[None, :] < e[:, None])
        rank = tl.sum(((gate[None, :] > gate[:, None]) | tied).to(tl.int32), 1)
        group = tl.where(confidence + consistency == 0, (2 * rank >= count).to(tl.int32), group)
    group = tl.where(present, group, -1)

    bound = half_log_vocab / (half_log_vocab + sigma_n)
    floor = confidence * (1 - bound) * strength + share
    beaten = tl.sum(tl.where(e == high, floor, 0.0), 0) > floor + confidence * bound
    rivals = tl.sum((present & ~in_high & ~beaten).to(tl.int32), 0)

    tl.store(out_group + row * K + e, group, e < K)
    tl.store(out_score + row * K + e, tl.where(present, score, 0.0), e < K)
    tl.store(out_settled + row, (rivals == 0) | (confidence == 0))


def reliability_triton(
    leader: Tensor,
    norm: Tensor,
    entropy: Tensor | None,
    terms: Tensor,
    vocab: int,
    gates: Tensor | None = None,
) -> Ranking:
    rows, experts = leader.shape
    ranking = Ranking(
        leader.new_empty((rows, experts)),
        norm.new_empty((rows, experts)),
        leader.new_empty(rows, dtype=torch.bool),
    )
    _reliability_kernel[(rows,)](
        *(x if x is None else x.contiguous() for x in (leader, norm, entropy, terms, gates)),
        *ranking, 0.5 * math.log(vocab), experts, triton.next_power_of_2(experts),
        num_warps=4 if experts <= 64 else 16,
    )  # fmt: skip
    return ranking


reliability = dispatch(reliability_triton, reliability_torch)
