"""The counters behind /metrics. They add up on the device, and nothing waits to read them."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from eaacd_kernels import tally
from eaacd_vllm.messages import COUNTERS
from eaacd_vllm.methods.base import Contrast, Decision

_ON_DEVICE = ("changed_tokens", "lambda", "masked_tokens", "masked_rows", "entropy_tokens")


class Counts:
    def __init__(self, methods: Iterable[str], device: torch.device) -> None:
        self.on_host: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        zeros = torch.zeros(len(_ON_DEVICE), dtype=torch.float64)
        self._totals = {method: zeros.to(device, copy=True) for method in methods}
        # Copied to without waiting, so a reader may see the totals of a step ago.
        self._mirrors = {
            method: zeros.pin_memory() if device.type == "cuda" else total
            for method, total in self._totals.items()
        }
        self._taken = {method: zeros.clone() for method in self._totals}

    def add(self, method: str, contrast: Contrast, rows: int, length: int) -> None:
        """The first `rows` of `contrast`, whose positions are all under `length`."""
        mask = flags = None
        if isinstance(decision := contrast.decision, Decision):
            mask, flags = decision.mask[:rows, :length], decision.used_entropies[:rows]
        counts = tally(
            contrast.logits[:rows], contrast.plain[:rows], contrast.uncertainty[:rows], mask, flags
        )
        self._totals[method] += counts.sum(0)
        self._mirrors[method].copy_(self._totals[method], non_blocking=True)

    def take(self) -> dict[str, dict[str, float]]:
        """Each method's increments since the last call."""
        increments = {}
        for method, mirror in self._mirrors.items():
            totals = mirror.clone()
            new = (totals - self._taken[method]).clamp(min=0).tolist()
            self._taken[method] = totals
            on_host = self.on_host.pop(method, {})
            increments[method] = {name: on_host.get(name, 0.0) for name in COUNTERS}
            for name, count in zip(_ON_DEVICE, new, strict=True):
                increments[method][name] += count
        return increments
