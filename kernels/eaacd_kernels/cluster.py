"""Agglomerative clustering with average linkage. A group is named by its lowest expert index."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_MOST_IN_REGISTERS = 128  # experts; the distances of 256 would fill a whole multiprocessor's


def cluster_torch(distance: Tensor, present: Tensor, groups: Tensor) -> Tensor:
    """Each expert's group [R, K], or -1 where not `present` [R, K].

    Merges until `groups` [R] remain. `distance` [R, K, K] must be exactly symmetric.
    """
    pairs = present[:, :, None] & present[:, None, :] & ~torch.eye(present.shape[1]).to(present)
    # In NumPy, whose many small calls take a fifth of PyTorch's time.
    distances = distance.masked_fill(~pairs, math.inf).cpu().numpy()
    leaders = np.where(present.cpu().numpy(), np.arange(present.shape[1], dtype=np.int32), -1)
    merges = (present.sum(-1) - groups).int().tolist()
    for apart, leader, count in zip(distances, leaders, merges, strict=True):
        size = [1] * len(leader)
        for _ in range(count):
            i, j = divmod(int(apart.argmin()), len(leader))  # the first minimum, so i < j
            merged = (size[i] * apart[i] + size[j] * apart[j]) / (size[i] + size[j])
            apart[i] = apart[:, i] = merged
            apart[j] = apart[:, j] = math.inf
            size[i] += size[j]
            leader[leader == j] = i
    return torch.from_numpy(leaders).to(distance.device)


# Merging the closest pair i < j:  d(i ∪ j, k) = (|i|·d(i, k) + |j|·d(j, k)) / (|i| + |j|)
@triton.jit
def _cluster_kernel(
    distance: tl.tensor,
    present: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    e = tl.arange(0, BLOCK_K)
    a, b = e[:, None], e[None, :]
    live = tl.load(present + row * K + e, e < K, 0) != 0
    pairs = live[:, None] & live[None, :] & (a != b)
    d = tl.load(distance + (row * K + a) * K + b, pairs, float("inf"))
    leader = tl.where(live, e, -1)
    size = tl.full([BLOCK_K], 1.0, tl.float32)

    for _ in range(tl.sum(live.to(tl.int32), 0) - tl.load(groups + row).to(tl.int32)):
        i = tl.argmin(tl.min(d, 1), 0)
        from_i = tl.min(tl.where(a == i, d, float("inf")), 0)
        j = tl.argmin(from_i, 0)
        from_j = tl.min(tl.where(a == j, d, float("inf")), 0)
        size_i = tl.sum(tl.where(e == i, size, 0.0), 0)
        size_j = tl.sum(tl.where(e == j, size, 0.0), 0)
        merged = (size_i * from_i + size_j * from_j) / (size_i + size_j)
        d = tl.where(a == i, merged[None, :], tl.where(b == i, merged[:, None], d))
        d = tl.where((a == j) | (b == j), float("inf"), d)
        size = tl.where(e == i, size_i + size_j, size)
        leader = tl.where(leader == j, i, leader)
    tl.store(out + row * K + e, leader, e < K)


@triton.jit
def _cluster_in_memory_kernel(
    distance: tl.tensor,
    present: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The same merges, a line at a time. Overwrites `distance`."""
    row = tl.program_id(0).to(tl.int64)
    distance += row * K * K
    e = tl.arange(0, BLOCK_K)
    leader = tl.where(tl.load(present + row * K + e, e < K, 0) != 0, e, -1)
    size = tl.full([BLOCK_K], 1.0, tl.float32)
    # No more than each group's distance to its nearest. A line is read once its bound is the least.
    bound = tl.where(leader == e, float("-inf"), float("inf"))

    merges = tl.sum((leader == e).to(tl.int32), 0) - tl.load(groups + row).to(tl.int32)
    while merges > 0:
        i = tl.minimum(tl.argmin(bound, 0), K - 1)
        others = (leader == e) & (e != i)
        from_i = tl.load(distance + i * K + e, others, float("inf"))
        nearest = tl.min(from_i, 0)
        if nearest > tl.min(bound, 0):  # never with a NaN, so the loop ends
            bound = tl.where(e == i, nearest, bound)
        else:
            j = tl.minimum(tl.argmin(from_i, 0), K - 1)
            others &= e != j
            from_j = tl.load(distance + j * K + e, others, float("inf"))
            size_i = tl.sum(tl.where(e == i, size, 0.0), 0)
            size_j = tl.sum(tl.where(e == j, size, 0.0), 0)
            merged = (size_i * from_i + size_j * from_j) / (size_i + size_j)
            tl.store(distance + i * K + e, merged, others)
            tl.store(distance + e * K + i, merged, others)
            tl.debug_barrier()  # other threads read these
            bound = tl.where(e == j, float("inf"), tl.where(merged < bound, merged, bound))
            size = tl.where(e == i, size_i + size_j, size)
            leader = tl.where(leader == j, i, leader)
            merges -= 1
    tl.store(out + row * K + e, leader, e < K)


def cluster_triton(distance: Tensor, present: Tensor, groups: Tensor) -> Tensor:
    rows, experts = present.shape
    block = triton.next_power_of_2(experts)
    leader = torch.empty_like(present, dtype=torch.int32, memory_format=torch.contiguous_format)
    kernel, warps = _cluster_kernel, 4 if block <= 64 else 8
    if experts > _MOST_IN_REGISTERS:
        kernel, warps, distance = _cluster_in_memory_kernel, 4, distance.clone()
    kernel[(rows,)](
        distance.contiguous(), present.contiguous(), groups.contiguous(), leader,
        experts, block, num_warps=warps,
    )  # fmt: skip
    return leader


cluster = dispatch(cluster_triton, cluster_torch)
