"""How each token was chosen, for the explain route. docs/reference/api.md has the fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.base import (
    Asked,
    Numbers,
    Observer,
    ObserverSetup,
    Reader,
    Sampled,
    Watched,
    normed_residual,
)
from eaacd_vllm.observers.risk.model import RiskModel
from eaacd_vllm.options import Options

_LOWEST = -9999.0  # vLLM's stand-in for −∞, which JSON lacks
_SIGNALS = ("lambda", "group", "reliability", "penalties", "mask")
# A row's numbers are the widths of these parts, then the parts. One that is absent has width 0.
_PARTS = (*_SIGNALS, "plain_token", "top", "plain", "served", "without_passage", "states")


class Trace(Observer):
    needs_contrast = True
    reads_passages = True

    def __init__(self, name: str, setup: ObserverSetup) -> None:
        super().__init__(name, setup)
        self.layers = setup.server.startup.risk_layers  # only their states leave the server
        risk_file = setup.files.get("risk")
        self.probe = RiskModel.model_validate(risk_file).probe if risk_file else None

    def residual_layers(self) -> Sequence[int]:
        return [*self.layers, *([self.probe.layer] if self.probe else [])]

    def check_server(self) -> None:
        if beyond := [layer for layer in self.layers if layer >= self.setup.layers]:
            last = self.setup.layers - 1
            raise UserError(f"risk_layers must be from 0 to {last} here, not {beyond[0]}.")

    def wants(self, options: Options, explained: bool) -> bool:
        return explained

    def watch(self, rows: Watched) -> dict[str, Tensor]:
        kept = {name: x for name in _SIGNALS if (x := rows.signal(name)) is not None}
        if "mask" in kept:
            kept["mask"] = kept["mask"][:, : rows.length]
        if (blind := rows.signal("logits_without_passage")) is not None:
            kept["without_passage"] = blind
        kept = {name: x.to(torch.float32, copy=True) for name, x in kept.items()}
        if layers := self.residual_layers():
            kept["states"] = torch.cat([normed_residual(rows, layer) for layer in layers], 1)
        return kept | {"plain": rows.copy_of_plain()}

    def numbers(self, kept: dict[str, Tensor], sampled: Sampled) -> Numbers:
        parts = kept | {"plain_token": kept["plain"].argmax(-1).float(), "served": sampled.scores()}
        parts["top"] = kept["plain"].float().log_softmax(-1).amax(-1)
        for name in kept.keys() & {"plain", "without_passage"}:
            parts[name] = sampled.scores(kept[name])
        rows = len(kept["plain"])
        columns = {name: parts[name].view(rows, -1) for name in _PARTS if _is_filled(parts, name)}
        widths = [columns[name].shape[1] if name in columns else 0 for name in _PARTS]
        return torch.tensor(widths).expand(rows, -1), torch.cat([*columns.values()], 1)

    def reader(self, asked: Asked) -> Reader:
        return _Tracing(self, asked)


def _is_filled(parts: dict[str, Tensor], name: str) -> bool:
    return name in parts and parts[name].numel() > 0


class _Tracing(Reader):
    def __init__(self, observer: Trace, asked: Asked) -> None:
        self._observer, self._asked = observer, asked
        self._entries: list[dict[str, Any]] = []
        self._state_sums = np.zeros((len(observer.layers), observer.setup.hidden_size))

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        assert numbers is not None
        for token, row in zip(tokens, numbers, strict=True):
            widths, values = row[: len(_PARTS)].astype(int), row[len(_PARTS) :]
            parts = dict(zip(_PARTS, np.split(values, widths.cumsum()[:-1]), strict=True))
            entry = _entry(token, parts)
            states = parts["states"].reshape(-1, self._observer.setup.hidden_size)
            self._state_sums += states[: len(self._state_sums)]
            if (probe := self._observer.probe) is not None:
                entry["probe"] = float(states[-1] @ probe.weights)
            self._entries.append(entry)

    def fields(self) -> dict[str, Any]:
        """The explain route adds the tokens' texts."""
        asked = self._asked
        fields: dict[str, Any] = {"trace": self._entries, "prompt_tokens": list(asked.prompt)}
        if asked.marked:
            fields["passage_tokens"] = [edge for span in asked.marked for edge in span]
        if layers := self._observer.layers:
            means = np.nan_to_num(self._state_sums / max(1, len(self._entries)))
            fields["hidden_means"] = dict(zip(layers, means.tolist(), strict=True))
        return fields


def _entry(token: int, parts: dict[str, NDArray]) -> dict[str, Any]:
    group = parts["group"]
    groups = [np.flatnonzero(group == j).tolist() for j in range(int(group.max(initial=-1)) + 1)]
    entry = {
        "token_id": token,
        "logprob": max(_LOWEST, float(parts["served"][0])),
        "plain_token_id": int(parts["plain_token"][0]),
        "plain_token_logprob": float(parts["top"][0]),
        "plain_logprob": float(parts["plain"][0]),
        "lambda": float(parts["lambda"][0] if parts["lambda"].size else parts["plain"][1]),
        "high_group": groups[0] if groups else [],
        "low_groups": groups[1:],
        "reliability": [float(parts["reliability"][members[0]]) for members in groups],
        "penalties": parts["penalties"][: len(groups[1:])].tolist(),
        "masked_positions": np.flatnonzero(parts["mask"]).tolist(),
    }
    if parts["without_passage"].size:
        entry["logprob_without_passage"] = float(parts["without_passage"][0])
    return entry
