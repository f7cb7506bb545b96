"""The counters behind /metrics. They add up on the device, and nothing waits to read them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from eaacd_vllm.methods.base import Contrast

_ON_DEVICE = ("changed_tokens", "lambda", "masked_tokens", "masked_rows", "entropy_tokens")
_ON_HOST = ("tokens", "shadow_tokens")


def row_counts(contrast: Contrast) -> Tensor:
    """[R, counters], in the order of `_ON_DEVICE`."""
    changed = contrast.logits.argmax(-1) != contrast.plain.argmax(-1)
    masked = entropies = torch.zeros_like(changed)
    if (decision := contrast.decision) is not None:
        masked, entropies = decision.mask.sum(-1), decision.used_entropies
    return torch.stack(
        [changed, contrast.uncertainty.nan_to_num(), masked, masked > 0, entropies], -1
    )


class Counts:
    def __init__(self, methods: Iterable[str], device: torch.device) -> None:
        self.on_host: dict[str, Counter[str]] = defaultdict(Counter)
        zeros = torch.zeros(len(_ON_DEVICE), dtype=torch.float64)
        self._totals = {method: zeros.to(device, copy=True) for method in methods}
        # Copied to without waiting, so a reader may see the totals of a step ago.
        self._mirrors = {
            method: zeros.pin_memory() if device.type == "cuda" else total
            for method, total in self._totals.items()
        }
        self._taken = {method: zeros.clone() for method in self._totals}

    def add(self, method: str, counts: Tensor) -> None:
        self._totals[method] += counts.sum(0)
        self._mirrors[method].copy_(self._totals[method], non_blocking=True)

    def take(self) -> dict[str, dict[str, float]]:
        """Each method's increments since the last call."""
        increments = {}
        for method, mirror in self._mirrors.items():
            totals = mirror.clone()
            new = (totals - self._taken[method]).clamp(min=0).tolist()
            self._taken[method] = totals
            on_host = self.on_host.pop(method, Counter())
            increments[method] = dict(zip(_ON_DEVICE, new, strict=True))
            increments[method] |= {name: on_host[name] for name in _ON_HOST}
        return increments
