"""Gives each answer the chance that it is wrong, and declines a risky one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.base import (
    Asked,
    Ending,
    Numbers,
    Observer,
    ObserverSetup,
    Reader,
    Sampled,
    Watched,
    normed_residual,
)
from eaacd_vllm.observers.risk.model import EXPERT_FEATURES, RiskModel, RunningFeatures, Signals
from eaacd_vllm.options import Options, ServerOptions


class _Kept(NamedTuple):
    plain: Tensor  # [R, V]
    experts: Tensor  # [R, 4]
    probe: Tensor  # [R, 1]


class Risk(Observer):
    """Its numbers are a token's `Signals`."""

    needs_contrast = True
    logits_copies = 1

    def __init__(self, name: str, setup: ObserverSetup) -> None:
        super().__init__(name, setup)
        self.model = RiskModel.model_validate(setup.files[name])
        self._probe_weights: Tensor | None = None

    @classmethod
    def load(cls, server: ServerOptions) -> Any:
        model = RiskModel.load(server.startup.risk_model)
        return model.model_dump(mode="json", exclude={"fitted_on"})

    def residual_layers(self) -> Sequence[int]:
        return [self.model.probe.layer] if self.model.probe else []

    def check_server(self) -> None:
        setup, probe = self.setup, self.model.probe
        if self.model.fingerprint or self.model.model != setup.checkpoint:
            self.model.check_model(setup.checkpoint, setup.fingerprint())
        if probe:
            probe.check_shape(self.name, setup.checkpoint, setup.layers, setup.hidden_size)

    def wants(self, options: Options, explained: bool) -> bool:
        return explained or options.risk != "off"

    def check(self, asked: Asked) -> None:
        if not asked.explained and (cause := self.model.mismatch(asked.options)):
            raise UserError(f"{cause} Set risk=off, or fit another with `eaacd tune --risk`.")
        uncertified = not self.model.threshold and asked.options.risk_threshold is None
        if uncertified and self.may_hold(asked):
            raise UserError(
                "The risk model certified no threshold, so risk=decline would withhold every "
                "answer. Set risk_threshold or risk=report, or fit another on more questions."
            )

    def default_temperature(self, options: Options) -> float | None:
        """The threshold's guarantee holds only at the temperature of the fit."""
        return self.model.temperature if options.risk == "decline" else None

    def may_hold(self, asked: Asked) -> bool:
        return asked.is_traffic and asked.options.risk == "decline"

    def watch(self, rows: Watched) -> _Kept:
        plain = rows.copy_of_plain()
        absent = plain.new_full((len(plain), len(EXPERT_FEATURES)), math.nan, dtype=torch.float32)
        experts = absent if rows.signal("group") is None else _expert_signals(rows)
        if (probe := self.model.probe) is None:
            return _Kept(plain, experts, absent[:, :1])
        if self._probe_weights is None:  # during start-up's rehearsal
            self._probe_weights = torch.tensor(probe.weights, device=plain.device)[:, None]
        return _Kept(plain, experts, normed_residual(rows, probe.layer) @ self._probe_weights)

    def numbers(self, kept: _Kept, sampled: Sampled) -> Numbers:
        plain = sampled.scores(kept.plain)
        served = plain if sampled.is_plain else sampled.scores()
        return torch.cat([plain, served[:, :1], kept.experts, kept.probe], 1)

    def reader(self, asked: Asked) -> Reader:
        return _Judging(self.model, asked, self.setup.served_name, self.may_hold(asked))


def _expert_signals(rows: Watched) -> Tensor:
    signals: Any = map(rows.signal, ("group", "reliability", "penalties", "mask"))
    group, reliability, penalties, mask = signals
    high, lows = group == 0, group.amax(-1, keepdim=True)
    best_high, best_low = (reliability.where(x, -math.inf).amax(-1) for x in (high, group > 0))
    real = torch.arange(penalties.shape[1], device=lows.device) < lows
    mean_penalty = (penalties.where(real, 0) / lows).sum(-1)
    sizes = (x.sum(-1, dtype=torch.float32) for x in (high, mask[:, : rows.length]))
    return torch.stack([best_high - best_low, mean_penalty, *sizes], -1)


class _Judging(Reader):
    def __init__(self, model: RiskModel, asked: Asked, served_name: str, holds: bool) -> None:
        self._model, self._asked, self._running = model, asked, RunningFeatures()
        self._labels = served_name, asked.options.decoding
        self._mismatch = model.mismatch(asked.options) if asked.explained else None
        self._exempt = False
        self.holds = holds

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        assert numbers is not None
        for row in numbers.tolist():
            self._running.add(Signals(*row))

    def fields(self) -> dict[str, Any]:
        asked, risk = self._asked, self._model.from_features(self._running.features())
        abstain = not self._exempt and self._model.abstains(risk, asked.options.risk_threshold)
        fields: dict[str, Any] = {"risk": risk, "abstain": abstain}
        outside = self._model.outside_fit(asked.temperature, asked.truncates, self._running.count)
        if asked.adapter:
            outside = f"The risk model was fitted on the base model, not with {asked.adapter}."
        if cause := self._mismatch or outside:
            fields["risk_warning"] = f"{cause} Its risk may not hold for this answer."
        return fields

    def finish(self, ending: Ending) -> str | None:
        options = self._asked.options
        self._exempt = options.risk_tool_calls == "pass" and ending.only_calls_tools()
        if self._exempt or not self._asked.is_traffic:
            return None
        fields = self.fields()
        metrics.risks().labels(*self._labels).observe(fields["risk"])
        if "risk_warning" in fields:
            metrics.counter("outside_fit", *self._labels).inc()
        if not (self.holds and fields["abstain"]):
            return None
        metrics.counter("declined", *self._labels).inc()
        return options.decline_text
