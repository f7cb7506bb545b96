"""What a method is, and what it may ask of the model."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from eaacd_vllm.methods.head import Head
from eaacd_vllm.options import Options, ServerOptions


@dataclass(frozen=True)
class Shape:
    """The facts about a model that limit a method's options."""

    layers: int
    experts: int
    top_k: int
    tied_embeddings: bool
    opaque: str | None = None  # why its attention cannot be read: "uses ALiBi"


class Experts(NamedTuple):
    hidden: Tensor  # [R, K, D], float32: the final hidden state had each expert been routed alone
    gates: Tensor  # [R, K]: the router's scores over all experts, which sum to 1
    routed: Tensor  # [R, K]: whether the router chose the expert


class Rows(Protocol):
    """R positions that have just been through the model."""

    head: Head
    hidden: Tensor  # [R, D]: the model's own final hidden state
    positions: Tensor  # [R]

    def experts(self) -> Experts:
        """Every expert of the last layer."""

    def attention(self) -> tuple[Tensor, int]:
        """The last layer's head-averaged attention weights [R, L], and its window.

        Where a row cannot see, its weights may hold anything.
        """

    def shadow(self, mask: Tensor, reencode: bool) -> Tensor | None:
        """`experts().hidden` with `mask` [R, L] hidden from attention, or None if unchanged.

        Call it before `experts`, and the two share one pass over the experts' weights.
        """

    def without_passage(self, reencode: bool) -> Tensor:
        """`hidden` with each row's passage hidden from attention."""

    def residual(self, layer: int) -> Tensor:
        """[R, D]: the residual stream after this many decoder layers."""

    def weak_logits(self) -> Tensor:
        """[R, V] from the method's second model: SCMoE's weak routing, or CD's amateur."""


class Explanation(Protocol):
    """How a method reached its logits. It must be a named tuple of tensors, for CUDA graphs."""

    def signals(self) -> dict[str, Tensor]: ...


class Decision(NamedTuple):
    """How EAACD reached each row's logits. M is the most groups that a row may have."""

    group: Tensor  # [R, K]: 0 is the high group, 1 and up the low ones, -1 unused
    reliability: Tensor  # [R, K]: T of each expert's group
    penalties: Tensor  # [R, M - 1]: G_j
    mask: Tensor  # [R, L]
    used_entropies: Tensor  # [R]

    def signals(self) -> dict[str, Tensor]:
        return self._asdict()


class WithoutPassage(NamedTuple):
    """How context-aware decoding reached them."""

    logits: Tensor  # [R, V]: z̃

    def signals(self) -> dict[str, Tensor]:
        return {"logits_without_passage": self.logits}


class Contrast(NamedTuple):
    logits: Tensor  # [R, V], float32: the method's, before any plausibility cut-off
    plain: Tensor  # [R, V]: z
    uncertainty: Tensor  # [R]: λ
    decision: Explanation | None = None

    def signals(self) -> dict[str, Tensor]:
        """What observers may read, by name. Each is [R, ...]."""
        return {"lambda": self.uncertainty} | (self.decision.signals() if self.decision else {})


class Skip(NamedTuple):
    """When a sampled row may take z, so that the method is never called for it."""

    # The method promises (1 − λ)·z + λ·W·(p − q), where p and q are mixes of normed states. A row
    # then skips if only its top token is read, and no p and q could change that.
    certain: bool = False
    below: float = 0.0  # the method itself gives z where λ is under this
    weight: float = 0.0  # if above 0, it takes the place of λ in that promise


class Method:
    """A function from rows to logits. The defaults suit a method with no options."""

    keeps_implausible = False  # whether tokens outside the cut-off keep z, instead of −∞
    skips_samples = False  # whether `Skip`'s promise gives the logits' scale too, as samples need

    def __init__(self, shape: Shape, server: ServerOptions) -> None:
        self.shape, self.server = shape, server

    def __call__(self, rows: Rows, settings: Tensor, variant: Any) -> Contrast:
        """`settings` [options, R] holds each row's `self.settings`; all rows share `variant`."""
        raise NotImplementedError

    def when_sampling(self, options: Options) -> Options:
        """The options for tokens that are generated at a temperature above 0. Only those that
        reach `settings` and `skip` may differ from the request's own."""
        return options

    def settings(self, options: Options) -> Sequence[float]:
        """The options that may differ between the rows of one call."""
        return ()

    def padding(self, options: Options) -> Sequence[float]:
        """The settings of a row that only fills a CUDA graph, and whose result is dropped."""
        return self.settings(options)

    def skip(self, options: Options) -> Skip:
        return Skip()

    def unflattens(self, options: Options) -> bool:
        """Whether the logits are those of `Skip`'s promise divided by max(1 − λ, 0.01)."""
        return False

    def variant(self, options: Options) -> Hashable:
        """The options that change what is run, so their rows cannot share a call."""
        return None

    def variants(self) -> Sequence[Options]:
        """Options that reach every variant, the costliest first. Start-up rehearses each."""
        return [Options()]

    def is_static(self, variant: Any) -> bool:
        """Whether to hold this variant in CUDA graphs: it must never wait for the device."""
        return False

    def residual_layers(self) -> Sequence[int]:
        """Every layer that the method may pass to `Rows.residual`."""
        return ()

    def check(self, options: Options) -> None:
        """Raise `UserError` if this model cannot serve these options."""


def uncertainty(logits: Tensor) -> Tensor:
    """λ = entropy(softmax(z)) / ln V."""
    return torch.special.entr(logits.float().softmax(-1)).sum(-1) / math.log(logits.shape[-1])


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    """½ KL(p ‖ m) + ½ KL(q ‖ m), with m their mean."""
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def plausible(plain: Tensor, cutoff: Tensor, allowed: Tensor | None) -> Tensor:
    """P(a) [R, V]: tokens with p ≥ a·max p, the maximum taken over the `allowed` ones."""
    candidates = plain if allowed is None else plain.masked_fill(~allowed, -math.inf)
    return plain >= candidates.amax(-1, keepdim=True).float() + cutoff.log()[:, None]
