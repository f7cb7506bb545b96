"""Steps 2 to 4: which experts are the high group, and which the low ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from eaacd_kernels import cluster, reliability
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.eaacd.settings import Settings
from eaacd_vllm.methods.head import Head


class Groups(NamedTuple):
    group: Tensor  # [R, K]: 0 is the high group, 1 and up the low ones, -1 unused
    reliability: Tensor  # [R, K]: T of each expert's group; exact where entropies were used
    used_entropies: Tensor  # [R]


def find_groups(head: Head, experts: Experts, settings: Settings) -> Groups:
    present = experts.routed | (settings.all_experts[:, None] > 0)  # [R, K]

    # 2. Groups.
    norm, distance = head.geometry(experts.hidden)
    leader = cluster(distance, present, settings.groups)

    # 3, 4. Confidence and reliability. Entropies cost K projections a row, so they are computed
    # only where some value of them could change the winner.
    terms = torch.stack([settings.confidence, settings.consistency], -1)
    settled = reliability(leader, norm, torch.zeros_like(norm), terms, head.vocab).settled
    needed = ~settled | (settings.always_entropies > 0)
    ranking = reliability(leader, norm, head.entropy(experts.hidden, needed), terms, head.vocab)

    by_router = (terms == 0).all(-1, keepdim=True)
    group = torch.where(by_router, _router_groups(experts.gates, present), ranking.group)
    return Groups(group, ranking.score, needed)


def _router_groups(gates: Tensor, present: Tensor) -> Tensor:
    """The ablation without steps 2 to 4: the half with the highest gates is the high group."""
    rank = gates.masked_fill(~present, -1).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    is_low = 2 * rank >= present.sum(-1, keepdim=True)
    return is_low.int().masked_fill(~present, -1)
