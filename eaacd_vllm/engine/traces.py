"""Holds per-token traces for the explain route, from its opening one to its closing it."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_vllm.engine.plan import Row
from eaacd_vllm.engine.signals import Residuals
from eaacd_vllm.messages import TracedSequence, TraceEntry
from eaacd_vllm.methods.base import Contrast, Decision, WithoutPassage

_LOWEST = -9999.0  # vLLM's stand-in for −∞, which JSON lacks


class _PendingEntry:
    """A traced row, copied out before the next call reuses the buffers and a token is sampled."""

    def __init__(self, trace: tuple[str, str], contrast: Contrast, row: int) -> None:
        self.trace = trace
        plain = contrast.plain[row].float().log_softmax(-1)
        self.logprobs = {"plain_logprob": plain}
        if isinstance(decision := contrast.decision, WithoutPassage):
            self.logprobs["logprob_without_passage"] = decision.logits[row].log_softmax(-1)
        self.fields: dict[str, Any] = {
            "plain_token_id": int(plain.argmax()),
            "lambda": float(contrast.uncertainty[row]),
            "high_group": [],
            "low_groups": [],
            "reliability": [],
            "penalties": [],
            "masked_positions": [],
        }
        if isinstance(decision, Decision):
            group = decision.group[row].tolist()
            groups = [[e for e, g in enumerate(group) if g == j] for j in range(max(group) + 1)]
            self.fields |= {
                "high_group": groups[0],
                "low_groups": groups[1:],
                "reliability": [float(decision.reliability[row, members[0]]) for members in groups],
                "penalties": decision.penalties[row, : len(groups) - 1].tolist(),
                "masked_positions": decision.mask[row].nonzero()[:, 0].tolist(),
            }

    def complete(self, token: int, logits: Tensor) -> TraceEntry:
        sampled = {
            "token_id": token,
            "logprob": max(_LOWEST, float(logits.float().log_softmax(-1)[token])),
        } | {name: float(values[token]) for name, values in self.logprobs.items()}
        return cast(TraceEntry, self.fields | sampled)


class Traces:
    def __init__(self, residuals: Residuals, layers: Sequence[int]) -> None:
        """Only these `layers` of the residual stream ever leave the worker."""
        self.residuals, self.layers = residuals, layers
        # Trace id -> (prompt's request id, sample of n) -> position -> entry.
        self._open: dict[str, dict[tuple[str, int], dict[int, TraceEntry]]] = {}
        self._pending: dict[Row, _PendingEntry] = {}

    def open(self, trace_id: str) -> None:
        self._open[trace_id] = {}

    def watch(self, rows: Sequence[Row], contrast: Contrast) -> None:
        for index, row in enumerate(rows):
            if row.request.trace is not None:
                with gpu_sync_allowed():
                    self._pending[row] = entry = _PendingEntry(row.request.trace, contrast, index)
                    entry.fields |= self._probed(
                        torch.tensor([row.token]).to(contrast.plain.device)
                    )

    def record(self, logits: Tensor, sampled: Tensor, request_ids: Sequence[str]) -> None:
        """A step that follows an abort finds its trace closed, and leaves nothing."""
        while self._pending:
            row, pending = self._pending.popitem()
            (trace_id, prompt), name = pending.trace, request_ids[row.sequence]
            # With n > 1, vLLM puts "<sample>_" before the id.
            sample = 0 if name.startswith(prompt) else int(name.partition("_")[0])
            if (sequences := self._open.get(trace_id)) is not None:
                with gpu_sync_allowed():
                    entry = pending.complete(int(sampled[row.sequence]), logits[row.sequence])
                sequences.setdefault((prompt, sample), {})[row.position] = entry

    def close(self, trace_id: str) -> list[TracedSequence]:
        return [
            {"prompt": prompt, "sample": sample, "entries": [e for _, e in sorted(entries.items())]}
            for (prompt, sample), entries in self._open.pop(trace_id, {}).items()
        ]

    def _probed(self, token: Tensor) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.residuals.probe is not None:
            fields["probe"] = float(self.residuals.scores(token))
        if self.layers:
            states = torch.cat([self.residuals.normed(layer, token) for layer in self.layers])
            fields["hidden"] = states.cpu().numpy().tobytes()
        return fields
