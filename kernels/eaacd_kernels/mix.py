"""The few hidden states whose projections `contrast` takes: h, c, p_r − c, then each c_j − c."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_TILE_ELEMENTS = 4096


def mix_experts_torch(
    own: Tensor, real: Tensor, shadow: Tensor, group: Tensor, gates: Tensor, raw: Tensor, width: int
) -> Tensor:
    """[R, 2 + `width`, D], float32, from the model's `own` state [R, D] and its experts'.

    Group 0 of `group` [R, K] is mixed from `real` [R, K, D], and the others from `shadow`. p_r
    takes `gates` [R, K] as they are where `raw` [R] is set, and else renormalised inside the group.
    """
    numbers = torch.arange(width, device=group.device)
    members = (group[:, None, :] == numbers[:, None]).float()  # [R, width, K]
    means = members / members.sum(-1, keepdim=True).clamp(min=1)
    gates = gates[:, None, :] * members[:, :1]
    total = gates.sum(-1, keepdim=True)
    shares = torch.where(total > 0, gates / total, means[:, :1])  # equal, should all underflow
    high = torch.where(raw[:, None, None] > 0, gates, shares) @ real
    centre, low = means[:, :1] @ real, means[:, 1:] @ shadow
    return torch.cat([own[:, None].float(), centre, high - centre, low - centre], 1)


@triton.jit
def _equal_shares(member: tl.tensor) -> tl.tensor:
    return member.to(tl.float32) / tl.maximum(tl.sum(member.to(tl.float32), 0), 1.0)


@triton.jit(do_not_specialize=["width"])
def _mix_experts_kernel(
    own: tl.tensor,
    real: tl.tensor,
    shadow: tl.tensor,
    groups: tl.tensor,
    gates: tl.tensor,
    raw: tl.tensor,
    out: tl.tensor,
    width: int,
    K: tl.constexpr,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    e, d = tl.arange(0, BLOCK_K), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    tile, inside = (row * K + e[:, None]) * D + d[None, :], d[None, :] < D
    out += row * (width + 2) * D + d
    group = tl.load(groups + row * K + e, e < K, -1)
    tl.store(out, tl.load(own + row * D + d, d < D, 0.0).to(tl.float32), d < D)

    gate, equal = tl.load(gates + row * K + e, group == 0, 0.0), _equal_shares(group == 0)
    total = tl.sum(gate, 0)
    share = tl.where(total > 0, gate / tl.where(total > 0, total, 1.0), equal)
    share = tl.where(tl.load(raw + row) > 0, gate, share)
    states = tl.load(real + tile, (group == 0)[:, None] & inside, 0.0)
    centre = tl.sum(equal[:, None] * states, 0)
    tl.store(out + D, centre, d < D)
    tl.store(out + 2 * D, tl.sum(share[:, None] * states, 0) - centre, d < D)

    states = tl.load(shadow + tile, (group > 0)[:, None] & inside, 0.0)
    for j in range(1, width):
        low = tl.sum(_equal_shares(group == j)[:, None] * states, 0)
        tl.store(out + (2 + j) * D, low - centre, d < D)


def mix_experts_triton(
    own: Tensor, real: Tensor, shadow: Tensor, group: Tensor, gates: Tensor, raw: Tensor, width: int
) -> Tensor:
    rows, experts, size = real.shape
    block_k = triton.next_power_of_2(experts)
    block_d = min(_TILE_ELEMENTS // block_k, triton.next_power_of_2(size))
    out = real.new_empty((rows, width + 2, size))
    _mix_experts_kernel[(rows, triton.cdiv(size, block_d))](
        *(x.contiguous() for x in (own, real, shadow, group, gates, raw)), out, width,
        experts, size, block_k, block_d,
    )  # fmt: skip
    return out


mix_experts = dispatch(mix_experts_triton, mix_experts_torch)
