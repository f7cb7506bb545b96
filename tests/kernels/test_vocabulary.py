import math

import pytest
import torch

from eaacd_kernels.contrast import contrast_torch, contrast_triton
from eaacd_kernels.entropy import expert_entropy_torch, expert_entropy_triton, merge_entropy


def entropy(logits):
    return torch.special.entr(logits.double().softmax(-1)).sum(-1)


@pytest.mark.parametrize("expert_entropy", [expert_entropy_triton, expert_entropy_torch])
@pytest.mark.parametrize(
    ("rows", "experts", "size", "vocab"), [(1, 5, 40, 16_501), (9, 30, 64, 777)]
)
def test_expert_entropy(expert_entropy, rows, experts, size, vocab, dtype, close):
    hidden = torch.randn(rows, experts, size).to(dtype)
    weight = (torch.randn(vocab, size) / 3).to(dtype)
    needed = torch.arange(rows) % 3 != 1
    logits = hidden.double() @ weight.double().T
    expected = torch.stack([logits.logsumexp(-1), entropy(logits)], -1) * needed[:, None, None]
    close(expert_entropy(hidden, weight, needed), expected)


def test_summaries_of_vocabulary_shards_merge():
    hidden, weight, needed = torch.randn(2, 3, 16), torch.randn(300, 16), torch.ones(2).bool()
    shards = [expert_entropy_torch(hidden, shard, needed) for shard in weight.split(170)]
    merged = merge_entropy(torch.stack(shards, -2))[..., 1]
    torch.testing.assert_close(merged, entropy(hidden @ weight.T).float())


@pytest.mark.parametrize("contrast", [contrast_triton, contrast_torch])
@pytest.mark.parametrize("vocab", [259, 5003])
def test_contrast(contrast, vocab, dtype, close):
    projected = (torch.randn(4, 6, vocab + 5) * 2).to(dtype)[..., :vocab]  # as padding leaves it
    projected[3, 3:] = 0  # every G_j is 0
    low_groups = torch.tensor([3, 1, 2, 2], dtype=torch.int32)
    logits, uncertainty, penalties = contrast(projected, low_groups, *torch.zeros(2, 4))

    for row, count in enumerate(low_groups.tolist()):
        z, c, routed, *offsets = projected[row].double()
        lows = c + torch.stack(offsets[:count])
        divergences = (c.softmax(-1) * (c.log_softmax(-1) - lows.log_softmax(-1))).sum(-1)
        shares = divergences / divergences.sum() if row < 3 else torch.full((count,), 1 / count)
        weight = entropy(z) / math.log(vocab)
        close(uncertainty[row], weight)
        close(penalties[row, :count], divergences)
        close(logits[row], (1 - weight) * z + weight * (c + routed - shares.double() @ lows))
