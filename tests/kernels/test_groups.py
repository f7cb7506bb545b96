import math
import sys
from unittest import mock

import pytest
import torch
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from eaacd_kernels.cluster import cluster_torch, cluster_triton
from eaacd_kernels.reliability import reliability_torch, reliability_triton

VOCAB = 1000


def cluster_in_memory(*args):
    """The kernel for hundreds of experts, on few enough for the interpreter."""
    with mock.patch.object(sys.modules[cluster_triton.__module__], "_MOST_IN_REGISTERS", 0):
        return cluster_triton(*args)


clusterers = pytest.mark.parametrize("cluster", [cluster_triton, cluster_in_memory, cluster_torch])
rankers = pytest.mark.parametrize("reliability", [reliability_triton, reliability_torch])


def random_distances(rows, experts):
    distance = torch.rand(rows, experts, experts)
    return (distance + distance.mT) * (1 - torch.eye(experts))


def random_groups(rows, experts):
    present = torch.rand(rows, experts) < 0.8
    return cluster_torch(random_distances(rows, experts), present, torch.full((rows,), 3))


@clusterers
@pytest.mark.parametrize("experts", [5, 60])
def test_cluster_matches_scipy(cluster, experts):
    distance, present = random_distances(4, experts), torch.ones(4, experts).bool()
    present[1, ::3] = False
    groups = torch.tensor([3.0, 2, 4, 8])
    for row, leaders in enumerate(cluster(distance, present, groups).tolist()):
        used = present[row].nonzero()[:, 0].tolist()
        labels = list(range(len(used)))
        if groups[row] < len(used):
            tree = linkage(squareform(distance[row][used][:, used].cpu()), "average")
            labels = cut_tree(tree, int(groups[row]))[:, 0].tolist()
        expected = {
            expert: used[labels.index(label)] for expert, label in zip(used, labels, strict=True)
        }
        assert leaders == [expected.get(expert, -1) for expert in range(experts)]


@clusterers
def test_cluster_ties_go_to_the_lowest_expert(cluster):
    leaders = cluster(torch.zeros(1, 5, 5), torch.ones(1, 5).bool(), torch.tensor([3.0]))
    assert leaders.tolist() == [[0, 0, 0, 3, 4]]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_clustering_in_memory_ends_whatever_the_distances(value):
    distance = random_distances(2, 7)
    distance[0], distance[1, 2], distance[1, :, 2] = value, value, value
    leaders = cluster_in_memory(distance, torch.ones(2, 7).bool(), torch.tensor([2.0, 2]))
    assert ((leaders >= 0) & (leaders < 7)).all()


@pytest.mark.parametrize("terms", [(1.0, 1.0), (1.0, 0.0), (0.0, 1.0)])
def test_reliability_matches_its_twin(terms):
    leader = random_groups(12, 13)
    arguments = (leader, 200 * torch.rand(12, 13), torch.rand(12, 13), torch.tensor([terms] * 12))
    torch.testing.assert_close(
        reliability_triton(*arguments, VOCAB), reliability_torch(*arguments, VOCAB)
    )


@rankers
def test_reliability_stays_finite_when_every_denominator_is_zero(reliability):
    leader, zeros = torch.tensor([[0, 1, 1, 0]], dtype=torch.int32), torch.zeros(1, 4)
    ranking = reliability(leader, zeros, zeros, torch.ones(1, 2), VOCAB)
    assert ranking.score.tolist() == [[0.25] * 4]
    assert ranking.group.tolist() == [[0, 1, 1, 0]]


@rankers
def test_no_entropies_can_change_a_settled_winner(reliability):
    rows, experts = 60, 10
    leader, terms = random_groups(rows, experts), torch.ones(rows, 2)
    norm = 100 + torch.rand(rows, experts) * torch.linspace(1, 400, rows)[:, None]
    first = reliability(leader, norm, torch.zeros_like(norm), terms, VOCAB)
    # The worst case: the winner's experts are uniform, and all the others certain.
    worst = reliability(leader, norm, (first.group == 0) * math.log(VOCAB), terms, VOCAB)
    changed = (first.group != worst.group).any(-1)
    assert first.settled.any() and changed.any()
    assert not (first.settled & changed).any()
