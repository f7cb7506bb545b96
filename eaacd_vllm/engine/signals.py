"""The few numbers a token that a risk is computed from. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eaacd_kernels import token_scores
from eaacd_vllm.engine.graphs import upload
from eaacd_vllm.engine.plan import Row
from eaacd_vllm.engine.taps import Taps
from eaacd_vllm.methods.base import Decision
from eaacd_vllm.risk import EXPERT_FEATURES, Probe


class Residuals:
    """The middle layers, as a probe reads them."""

    def __init__(self, taps: Taps, probe: Probe | None, device: torch.device) -> None:
        self.taps, self.probe = taps, probe
        self._weights = torch.tensor(probe.weights if probe else [], device=device)

    def normed(self, layer: int, tokens: Tensor) -> Tensor:
        """[R, D], for these tokens of the batch."""
        stream = self.taps.streams[layer].index_select(0, tokens).float()
        return F.rms_norm(stream, stream.shape[1:], eps=1e-6)

    def scores(self, tokens: Tensor) -> Tensor:
        """[R]; NaN without a probe."""
        if self.probe is None:
            return self._weights.new_full(tokens.shape, math.nan)
        return self.normed(self.probe.layer, tokens) @ self._weights


class _Watched(NamedTuple):
    rows: Sequence[Row]
    table: Tensor  # [4, R]: each row's token, its request, where it stood, and 0, 1, 2 ...
    plain: Tensor  # [R, V]
    experts: Tensor  # [R, 4]


class Signaller:
    """One step's `risk.Signals`."""

    def __init__(self, residuals: Residuals) -> None:
        self.residuals = residuals
        self._watched: list[_Watched] = []

    def watch(self, rows: dict[int, Row], plain: Tensor, decision: object = None) -> None:
        """Copies what the next call, or the sampler, may overwrite. `rows` are keyed by where they
        stand in `plain` and `decision`."""
        wanted = {place: row for place, row in rows.items() if row.request.wants_risk}
        if not wanted:
            return
        columns = [(r.token, r.sequence, at, i) for i, (at, r) in enumerate(wanted.items())]
        table = upload(columns, plain.device)
        if not isinstance(decision, Decision):
            shape = len(wanted), len(EXPERT_FEATURES)
            experts = plain.new_full(shape, math.nan, dtype=torch.float32)
        else:
            length = max(row.position for row in wanted.values()) + 1
            experts = _expert_signals(decision, length).index_select(0, table[2])
        copy = plain.index_select(0, table[2])
        self._watched.append(_Watched([*wanted.values()], table, copy, experts))

    def collect(self, logits: Tensor, sampled: Tensor, masked: bool) -> dict[int, Tensor]:
        """By request of the batch. The copy to the host is queued ahead of that of the `sampled`
        tokens [requests], so its result is valid by the time that they are. `masked` says that
        vLLM has since banned tokens in `logits`."""
        found: dict[int, Tensor] = {}
        while self._watched:
            rows, (tokens, requests, _, order), plain, experts = self._watched.pop()
            chosen = sampled.index_select(0, requests)
            scores = served = token_scores(plain, order, chosen)
            if masked or rows[0].request.contrasts:
                served = token_scores(logits, requests, chosen)
            columns = [scores, served[:, :1], experts, self.residuals.scores(tokens)[:, None]]
            on_host = torch.cat(columns, 1).to("cpu", non_blocking=True)
            found |= {row.sequence: signals for row, signals in zip(rows, on_host, strict=True)}
        return found


def _expert_signals(decision: Decision, length: int) -> Tensor:
    group, reliability, penalties = decision[:3]
    high, lows = group == 0, group.amax(-1, keepdim=True)
    best_high, best_low = (reliability.where(x, -math.inf).amax(-1) for x in (high, group > 0))
    real = torch.arange(penalties.shape[1], device=lows.device) < lows
    mean_penalty = (penalties.where(real, 0) / lows).sum(-1)
    sizes = (x.sum(-1, dtype=torch.float32) for x in (high, decision.mask[:, :length]))
    return torch.stack([best_high - best_low, mean_penalty, *sizes], -1)
