"""The LM head. Logits are linear in the hidden state, which is what makes EAACD cheap."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from eaacd_kernels import expert_entropy, merge_entropy

_GRAM_CHUNK = 4096
_CPU_TILE = 1024


class Head:
    """logits = scale·W·h, where W may be this rank's share of the vocabulary.

    Args:
        weight: [rows, D]; rows past the vocabulary's end are padding.
        scale: the model's logit scaling.
        vocab: V, over all ranks; by default the rows of `weight`.
        first_token: the token id of the first row.
        gather: concatenates a tensor from every rank along its last dimension.
    """

    def __init__(
        self,
        weight: Tensor,
        scale: float = 1.0,
        vocab: int | None = None,
        first_token: int = 0,
        gather: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self.weight, self.scale, self.gather = weight, scale, gather
        self.vocab = vocab or len(weight)
        self._unpadded = weight[: self.vocab - first_token]

    def project(self, hidden: Tensor) -> Tensor:
        """[..., D] -> [..., V], in the model's dtype."""
        scaled = self._scaled(hidden)
        if scaled.is_cuda:
            logits = F.linear(scaled, self.weight)
        else:  # with few rows, MKL is up to twice as fast on slices of the head
            logits = torch.cat([F.linear(scaled, w) for w in self.weight.split(_CPU_TILE)], -1)
        return self.gather(logits)[..., : self.vocab]

    def entropy(self, hidden: Tensor, needed: Tensor) -> Tensor:
        """[R, K, D] -> [R, K] entropies of the softmax; 0 in rows that are not `needed` [R]."""
        summary = expert_entropy(self._scaled(hidden), self._unpadded, needed)
        return merge_entropy(self.gather(summary).unflatten(-1, (-1, 2)))[..., 1] * needed[:, None]

    def geometry(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits' L2 norms [R, K] and cosine distances [R, K, K], without the logits."""
        # Experts differ little, so only their offsets from the mean are rounded to the model's
        # dtype, and distances come from those of centred unit vectors rather than from 1 − cos.
        exact, rounded = self.factor
        mean = hidden.mean(1, keepdim=True)
        points = mean @ exact + (hidden - mean).to(rounded.dtype) @ rounded  # [R, K, D]
        length = points.norm(dim=-1, keepdim=True)
        points /= length.clamp(min=1e-30)
        points -= points.mean(1, keepdim=True)
        inner = points @ points.mT
        square = inner.diagonal(dim1=1, dim2=2)
        distance = (square[:, :, None] + square[:, None, :] - (inner + inner.mT)) / 2
        return length[..., 0] * (self.scale * math.sqrt(self.vocab)), distance

    @cached_property
    def factor(self) -> tuple[Tensor, Tensor]:
        """F with F·Fᵀ = WᵀW / V, in float32 and in the model's dtype: h·F has W·h's angles."""
        size = self.weight.shape[1]
        gram = self.weight.new_zeros((size, size), dtype=torch.float64)
        for rows in self._unpadded.split(_GRAM_CHUNK):
            gram.addmm_(rows.double().T, rows.double())
        # Ranks exchange float32 factors: unlike a rounded WᵀW, their products stay positive.
        factors = self.gather(_cholesky(gram / self.vocab).float())
        if factors.shape[1] > size:
            factors = _cholesky(factors.double() @ factors.double().T).float()
        return factors, factors.to(self.weight.dtype)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return (hidden if self.scale == 1 else hidden * self.scale).to(self.weight.dtype)


def _cholesky(gram: Tensor) -> Tensor:
    """A ridge far below float32's resolution lets a singular matrix through. Changes `gram`."""
    diagonal = gram.diagonal()
    diagonal += 1e-10 * diagonal.mean() + 1e-60
    return torch.linalg.cholesky(gram).contiguous()
