"""The savings that `Head` makes are exact."""

import pytest
import torch
import torch.nn.functional as F

from eaacd_vllm.methods.head import Head


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("vocab", [20, 500])  # the first makes WᵀW singular
def test_geometry_resolves_distances_that_one_minus_cosine_would_lose(dtype, tolerance, vocab):
    noise = torch.Generator().manual_seed(0)
    weight = (torch.randn(vocab + 7, 32, generator=noise) + 1).to(dtype)
    hidden = torch.randn(3, 1, 32, generator=noise) + 1e-3 * torch.randn(3, 6, 32, generator=noise)
    norm, distance = Head(weight, scale=0.5, vocab=vocab).geometry(hidden)

    logits = 0.5 * hidden.double() @ weight[:vocab].double().T
    expected = 1 - F.cosine_similarity(logits[:, :, None], logits[:, None], dim=-1)
    assert expected.max() < 1e-5
    assert torch.equal(distance, distance.mT)
    torch.testing.assert_close(norm.double(), logits.norm(dim=-1), rtol=1e-4, atol=0)
    torch.testing.assert_close(distance.double(), expected, rtol=tolerance, atol=1e-12)
