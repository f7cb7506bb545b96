"""Counts what each method did to each token, for /metrics, in one table for the whole step.

`engine/scheduler.py` passes the table on, and `api/replies/counting.py` adds it up.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from eaacd_kernels import tally
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.engine.plan import PlannedRow
from eaacd_vllm.engine.stock import InputBatch
from eaacd_vllm.methods.base import Contrast
from eaacd_vllm.observers.channel import COUNTED, TALLIED, StepCounts

_METHOD, _LAMBDA, _SKIPPED, _SHADOW = map(
    COUNTED.index, ("method", "lambda", "skipped_tokens", "shadow_tokens")
)
_UNCOUNTED = -1  # in place of a method's number


class Counting:
    def __init__(self, methods: Sequence[str], slots: int, width: int) -> None:
        """A step gives a request at most `width` tokens."""
        self._width = width
        self._numbers = {name: number for number, name in enumerate(methods)}
        self._methods = np.full(slots, _UNCOUNTED)  # of the request in each of vLLM's slots
        # By method: tokens that ran a second time. They are counted with its next sampled rows.
        self.shadow_tokens: Counter[str] = Counter()
        self._contrasted: list[PlannedRow] = []
        self._tallies: list[Tensor] = []  # of those rows, on the device
        self._skipped: dict[PlannedRow, float] = {}

    def add_request(self, slot: int, method: str | None) -> None:
        """`method` is None for a request whose tokens reach no user."""
        self._methods[slot] = _UNCOUNTED if method is None else self._numbers[method]

    def add_contrasted(self, rows: Sequence[PlannedRow], contrast: Contrast) -> None:
        """`rows` share a call. The next call may overwrite `contrast`."""
        if rows[0].request.call.method == PLAIN:  # it is here only for its cut-off
            return
        size, signals = len(rows), contrast.signals()
        if (mask := signals.get("mask")) is not None:
            mask = mask[:size, : max([row.position for row in rows]) + 1]
        if (flags := signals.get("used_entropies")) is not None:
            flags = flags[:size]
        logits, plain, uncertainty = (x[:size] for x in contrast[:3])
        self._tallies.append(tally(logits, plain, uncertainty, mask, flags))
        self._contrasted += rows

    def add_skipped(self, rows: dict[PlannedRow, float]) -> None:
        """With the λ of each, which is on the host: so they cost the device nothing more."""
        self._skipped |= rows

    def take(self, batch: InputBatch) -> dict[str, Tensor]:
        """The step's counts, as entries for the dictionary that vLLM hands to its scheduler."""
        methods = self._methods[batch.idx_mapping_np]
        table = np.zeros((len(methods), self._width, len(COUNTED)), np.float32)
        table[..., _METHOD] = methods[:, None]
        rows = *self._contrasted, *self._skipped
        places = [row.sequence * self._width + row.nth for row in rows]
        lines, split = np.array(places, np.int64), len(self._contrasted)
        if self._skipped:
            flat, skipped = table.reshape(-1, len(COUNTED)), lines[split:]
            flat[skipped, _LAMBDA], flat[skipped, _SKIPPED] = [*self._skipped.values()], 1
        if self.shadow_tokens and places:
            self._share_shadow_tokens(table[:, 0], lines // self._width)
        counts = StepCounts(
            torch.from_numpy(table), torch.from_numpy(lines[:split]), self._download()
        )
        self._contrasted, self._tallies, self._skipped = [], [], {}
        return counts.as_entries()

    def discard(self) -> None:
        """What start-up ran is not traffic."""
        self._contrasted, self._tallies, self._skipped = [], [], {}
        self.shadow_tokens.clear()

    def _share_shadow_tokens(self, firsts: np.ndarray, sampling: np.ndarray) -> None:
        """Evenly, on the first token of each `sampling` request: drafts may yet be rejected."""
        samples = np.bincount(sampling, minlength=len(firsts)) > 0
        for method in [*self.shadow_tokens]:
            (own,) = (samples & (firsts[:, _METHOD] == self._numbers[method])).nonzero()
            if len(own):
                each, rest = divmod(self.shadow_tokens.pop(method), len(own))
                firsts[own, _SHADOW] = each
                firsts[own[:rest], _SHADOW] += 1

    def _download(self) -> Tensor:
        """The copies are only queued. They arrive before the step's sampled tokens do."""
        pinned = any(part.is_cuda for part in self._tallies)
        shape = len(self._contrasted), len(TALLIED)
        host, start = torch.empty(shape, dtype=torch.float32, pin_memory=pinned), 0
        for part in self._tallies:
            host[start : start + len(part)].copy_(part, non_blocking=True)
            start += len(part)
        return host
