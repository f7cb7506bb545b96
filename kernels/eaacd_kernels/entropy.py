"""Every expert's LM-head projection, fused with the entropy of its softmax.

A slice of the vocabulary is summarised by two numbers: its log-sum-exp, and the entropy of the
softmax over that slice alone. Summaries merge exactly, across tiles and across ranks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch, dot

_SPLITS = 128  # about one program per SM, even when a single row needs entropies
_TWIN_TILE_ELEMENTS = 1 << 21


def merge_entropy(parts: Tensor) -> Tensor:
    """[..., parts, 2] summaries of disjoint slices -> the [..., 2] summary of their union."""
    log_mass, entropy = parts.unbind(-1)
    total = log_mass.logsumexp(-1)
    log_share = log_mass - total[..., None]
    return torch.stack([total, (log_share.exp() * (entropy - log_share)).sum(-1)], -1)


def expert_entropy_torch(hidden: Tensor, weight: Tensor, needed: Tensor) -> Tensor:
    """[R, K, 2] summaries of `hidden` [R, K, D] @ `weight`.T; zeros for rows not `needed` [R]."""
    summary = hidden.new_zeros((*hidden.shape[:2], 2), dtype=torch.float32)
    hidden = hidden[needed]
    if len(hidden):
        tile = min(2048, max(128, _TWIN_TILE_ELEMENTS // hidden[..., 0].numel()))
        parts = []
        for rows in weight.split(tile):
            logits = (hidden @ rows.T).float()
            log_mass = logits.logsumexp(-1)
            log_p = logits.sub_(log_mass[..., None])
            parts.append(torch.stack([log_mass, -(log_p.exp() * log_p).sum(-1)], -1))
        summary[needed] = merge_entropy(torch.stack(parts, -2))
    return summary


# With m = max x, s = Σ exp(x − m) and t = Σ exp(x − m)·(x − m):
#     log-sum-exp = m + ln s        entropy = ln s − t / s
@triton.jit
def _expert_entropy_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    vocab: int,
    span: int,
    K: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # `order` lists the needed rows first, so their experts fill whole tiles and the rest exit.
    needed = tl.load(count) * K
    if tl.program_id(0) * BLOCK_M >= needed:
        return
    packed = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = packed < needed
    expert = tl.load(order + packed // K, live, 0) * K + packed % K

    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    mass = tl.zeros([BLOCK_M], tl.float32)
    moment = tl.zeros([BLOCK_M], tl.float32)
    first = tl.program_id(1) * span
    for start in range(first, tl.minimum(first + span, vocab), BLOCK_V):
        token = start + tl.arange(0, BLOCK_V)
        weight_row = tl.minimum(token, vocab - 1).to(tl.int64) * D  # clamped: no mask in the loop
        logits = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
        for offset in range(0, D, BLOCK_D):
            d = offset + tl.arange(0, BLOCK_D)
            if D % BLOCK_D == 0:
                h = tl.load(hidden + expert[:, None] * D + d[None, :])
                w = tl.load(weight + weight_row[None, :] + d[:, None])
            else:
                h = tl.load(hidden + expert[:, None] * D + d[None, :], d[None, :] < D, 0.0)
                w = tl.load(weight + weight_row[None, :] + d[:, None], d[:, None] < D, 0.0)
            logits = dot(h, w, logits)

        new_top = tl.maximum(top, tl.max(logits, 1))  # the clamped copies cannot raise it
        shift = tl.where(mass > 0, top - new_top, 0.0)
        centred = logits - new_top[:, None]
        p = tl.where(token[None, :] < vocab, tl.exp(centred), 0.0)
        moment = tl.exp(shift) * (moment + mass * shift) + tl.sum(p * centred, 1)
        mass = tl.exp(shift) * mass + tl.sum(p, 1)
        top = new_top

    out = parts + (expert * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(out, top + tl.log(mass), live)
    tl.store(out + 1, tl.log(mass) - moment / mass, live)


@triton.jit
def _merge_entropy_kernel(
    parts: tl.tensor, needed: tl.tensor, out: tl.tensor, splits: int, BLOCK: tl.constexpr
) -> None:
    slot = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    wanted, split = tl.load(needed + tl.program_id(0)) != 0, tl.arange(0, BLOCK)
    parts += (slot * splits + split) * 2
    log_mass = tl.load(parts, wanted & (split < splits), -1e30)
    entropy = tl.load(parts + 1, wanted & (split < splits), 0.0)
    top = tl.max(log_mass, 0)
    total = top + tl.log(tl.sum(tl.exp(log_mass - top), 0))
    merged = tl.sum(tl.exp(log_mass - total) * (entropy - (log_mass - total)), 0)
    tl.store(out + slot * 2, tl.where(wanted, total, 0.0))
    tl.store(out + slot * 2 + 1, tl.where(wanted, merged, 0.0))


def expert_entropy_triton(hidden: Tensor, weight: Tensor, needed: Tensor) -> Tensor:
    rows, experts, size = hidden.shape
    vocab = len(weight)
    if hidden.element_size() == 4:  # float32 tiles must be smaller to fit shared memory
        block_m, block_v, block_d, warps = 64, 64, 32, 4
    elif rows * experts <= 64:
        block_m, block_v, block_d, warps = 64, 128, 64, 4
    else:
        block_m, block_v, block_d, warps = 128, 256, 64, 8
    span = triton.cdiv(triton.cdiv(vocab, block_v), _SPLITS) * block_v
    splits = triton.cdiv(vocab, span)

    parts = hidden.new_empty((rows, experts, splits, 2), dtype=torch.float32)
    order = needed.view(torch.uint8).argsort(descending=True, stable=True)
    # Rows vary fastest, so programs that run together share weight tiles in L2.
    _expert_entropy_kernel[(triton.cdiv(rows * experts, block_m), splits)](
        hidden.contiguous(), weight.contiguous(), order, needed.sum(), parts, vocab, span,
        experts, size, block_m, block_v, block_d, num_warps=warps, num_stages=3,
    )  # fmt: skip
    summary = parts.new_empty((rows, experts, 2))
    _merge_entropy_kernel[(rows, experts)](
        parts, needed.contiguous(), summary, splits, _SPLITS, num_warps=1
    )
    return summary


expert_entropy = dispatch(expert_entropy_triton, expert_entropy_torch)
