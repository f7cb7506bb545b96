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
    present = experts.routed.logical_or(settings.all_experts[:, None])  # [R, K]

    # 2. Groups.
    norm, distance = head.geometry(experts.hidden)
    leader = cluster(distance, present, settings.groups)

    # 3, 4. Confidence and reliability. Entropies cost K projections a row, so they are computed
    # only where some value of them could change the winner.
    terms = torch.stack([settings.confidence, settings.consistency], -1)
    settled = reliability(leader, norm, None, terms, head.vocab).settled
    needed = settled <= settings.always_entropies  # unsettled at 0, all at 1, none at -1
    entropy = head.entropy(experts.hidden, needed)
    ranking = reliability(leader, norm, entropy, terms, head.vocab, experts.gates)
    return Groups(ranking.group, ranking.score, needed)
