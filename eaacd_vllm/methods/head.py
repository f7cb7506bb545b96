"""The LM head. Logits are linear in the hidden state, which is what makes EAACD cheap."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from eaacd_kernels import SkipBound, expert_entropy, geometry, merge_entropy

_CHUNK = 4096  # rows of the head that are widened at once


class Head:
    """logits = scale·W·h, where W may be this rank's share of the vocabulary.

    Args:
        weight: [rows, D]; rows past the vocabulary's end are padding. With no rows, the head is
            not linear, and can only `project`.
        scale: the model's logit scaling.
        vocab: V, over all ranks; by default the rows of `weight`.
        first_token: the token id of the first row.
        gather: concatenates a tensor from every rank along its last dimension.
        linear: [N, D] -> [N, rows], where there is a faster way to multiply by `weight`.
    """

    def __init__(
        self,
        weight: Tensor,
        scale: float = 1.0,
        vocab: int | None = None,
        first_token: int = 0,
        gather: Callable[[Tensor], Tensor] = lambda x: x,
        linear: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.weight, self.scale, self.gather = weight, scale, gather
        self.vocab = vocab or len(weight)
        self._linear = linear or (lambda x: F.linear(x, weight))
        self._unpadded = weight[: self.vocab - first_token]

    @property
    def is_linear(self) -> bool:
        return len(self.weight) > 0

    def project(self, hidden: Tensor) -> Tensor:
        """[..., D] -> [..., V], in the model's dtype."""
        logits = self._linear(self._scaled(hidden).reshape(-1, hidden.shape[-1]))
        return self.gather(logits)[:, : self.vocab].view(*hidden.shape[:-1], self.vocab)

    def entropy(self, hidden: Tensor, needed: Tensor) -> Tensor:
        """[R, K, D] -> [R, K] entropies of the softmax; 0 in rows that are not `needed` [R]."""
        summary = self.gather(expert_entropy(self._scaled(hidden), self._unpadded, needed))
        if summary.shape[-1] == 2:  # one rank
            return summary[..., 1]
        return merge_entropy(summary.unflatten(-1, (-1, 2)))[..., 1] * needed[:, None]

    def geometry(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits' L2 norms [R, K] and cosine distances [R, K, K], without the logits."""
        # Experts differ little, so only their offsets from the mean take the model's dtype.
        exact, rounded = self.factor
        mean = hidden.mean(1, keepdim=True)
        offsets = torch.sub(hidden, mean, out=rounded.new_empty(hidden.shape))
        return geometry(mean @ exact, offsets @ rounded, self.scale * math.sqrt(self.vocab))

    def skip_bound(self, gamma: Tensor) -> SkipBound:
        """How far apart two states, RMS-normed with weight `gamma`, can put the logits."""
        gains = gamma.float() * (2 * self.scale * math.sqrt(len(gamma)))
        total = self._unpadded.sum(0, dtype=torch.float32)
        mean = self.gather(total[:, None]).sum(-1) / self.vocab
        norms = [((rows - mean) * gains).norm(dim=-1) for rows in self.weight.split(_CHUNK)]
        tokens = self.gather(torch.cat(norms))
        whole = len(tokens) == len(self.weight)  # else a pair of rows may be on two ranks
        return SkipBound(tokens[: self.vocab], self.weight.contiguous() if whole else None, gains)

    @cached_property
    def factor(self) -> tuple[Tensor, Tensor]:
        """F with F·Fᵀ = WᵀW / V, in float32 and in the model's dtype: h·F has W·h's angles."""
        size = self.weight.shape[1]
        gram = self.weight.new_zeros((size, size), dtype=torch.float64)
        for rows in self._unpadded.split(_CHUNK):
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
