"""Holds per-token traces for the explain route, from its opening one to its closing it."""

from typing import Any, cast

from torch import Tensor

from eaacd_vllm.messages import TracedSequence, TraceEntry
from eaacd_vllm.methods.base import Contrast

_LOWEST = -9999.0  # vLLM's stand-in for −∞, which JSON lacks


class PendingEntry:
    """A traced row, copied out before the next call reuses the buffers and a token is sampled."""

    def __init__(self, trace: tuple[str, str], contrast: Contrast, row: int) -> None:
        self.trace = trace
        self.plain = contrast.plain[row].float().log_softmax(-1)
        self.fields: dict[str, Any] = {
            "plain_token_id": int(self.plain.argmax()),
            "lambda": float(contrast.uncertainty[row]),
            "high_group": [],
            "low_groups": [],
            "reliability": [],
            "penalties": [],
            "masked_positions": [],
        }
        if (decision := contrast.decision) is not None:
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
            "plain_logprob": float(self.plain[token]),
        }
        return cast(TraceEntry, self.fields | sampled)


class Traces:
    def __init__(self) -> None:
        # Trace id -> (prompt's request id, sample of n) -> position -> entry.
        self._open: dict[str, dict[tuple[str, int], dict[int, TraceEntry]]] = {}

    def open(self, trace_id: str) -> None:
        self._open[trace_id] = {}

    def record(self, trace: tuple[str, str], request_id: str, at: int, entry: TraceEntry) -> None:
        """A step that follows an abort finds its trace closed, and leaves nothing."""
        trace_id, prompt = trace
        # With n > 1, vLLM puts "<sample>_" before the id.
        sample = 0 if request_id.startswith(prompt) else int(request_id.partition("_")[0])
        if (sequences := self._open.get(trace_id)) is not None:
            sequences.setdefault((prompt, sample), {})[at] = entry

    def close(self, trace_id: str) -> list[TracedSequence]:
        return [
            {"prompt": prompt, "sample": sample, "entries": [e for _, e in sorted(entries.items())]}
            for (prompt, sample), entries in self._open.pop(trace_id, {}).items()
        ]
