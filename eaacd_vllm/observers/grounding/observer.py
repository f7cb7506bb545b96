"""Flags the sentences that the sources do not support, cites the rest, and may withhold them."""

import functools
import hashlib
import json
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.base import (
    Asked,
    Observer,
    ObserverSetup,
    Reader,
    Residuals,
    normed_residual,
)
from eaacd_vllm.observers.grounding.checker import CheckerFile, CheckerProcess
from eaacd_vllm.observers.grounding.probe import GroundingModel, SecondOpinion
from eaacd_vllm.observers.grounding.reader import Judging
from eaacd_vllm.observers.grounding.verdicts import Verdicts
from eaacd_vllm.options import Options, ServerOptions


class Grounding(Observer):
    """The worker has nothing to do, unless a probe gives a second opinion. Then its one number is
    the probe's score of the token that a row has read."""

    reads_passages = reads_text = True

    def __init__(self, name: str, setup: ObserverSetup) -> None:
        super().__init__(name, setup)
        checker, probe = setup.files[name]
        self._file = CheckerFile.model_validate(checker)
        self._second = GroundingModel.model_validate(probe) if probe else None
        self._weights: Tensor | None = None
        self._checker: CheckerProcess | None = None
        self._verdicts: weakref.WeakKeyDictionary[Asked, Verdicts] = weakref.WeakKeyDictionary()

    @classmethod
    def load(cls, server: ServerOptions) -> Any:
        checker, probe = CheckerFile.load(server.startup.grounding_checker), None
        if (path := server.startup.grounding_model) is not None:
            probe = GroundingModel.load(path).model_dump(mode="json")
        return [checker.model_dump(mode="json", exclude={"fitted_on"}), probe]

    def residual_layers(self) -> Sequence[int]:
        return [self._second.probe.layer] if self._second else []

    def check_server(self) -> None:
        if second := self._second:
            setup = self.setup
            second.check_model(setup.checkpoint, setup.fingerprint())
            second.probe.check_shape(self.name, setup.checkpoint, setup.layers, setup.hidden_size)

    def gpu_bytes(self) -> int:
        return self._file.gpu_bytes

    def start(self, device: str) -> None:
        self._checker = CheckerProcess(self._file, device)
        weakref.finalize(self, self._checker.close)
        self._checker.wait_until_ready()
        metrics.checker_queue().labels(self.setup.served_name)  # so that it shows, at 0

    def describe(self) -> dict[str, Any]:
        files = json.dumps(self.setup.files[self.name]).encode()
        return {
            "checker": self._file.model,
            "checker_file": self.setup.server.startup.grounding_checker,
            "file": self.setup.server.startup.grounding_model,
            "digest": hashlib.sha256(files).hexdigest()[:16],
            "threshold": self._threshold(self.setup.server.defaults),
        }

    def may_hold(self, asked: Asked) -> bool:
        return asked.options.grounding != "report" and asked.is_traffic

    def check(self, asked: Asked) -> None:
        if asked.options.grounding == "withhold" and asked.is_traffic and asked.structured:
            raise UserError(
                "grounding=withhold would break structured output by dropping parts of it; "
                "use grounding=decline or report."
            )
        if self._checker:  # else start-up is checking the server's defaults
            self._verdicts[asked] = Verdicts(self._checker, asked, self.setup.served_name)

    def has_numbers(self, options: Options) -> bool:
        return self._second is not None

    def watch(self, rows: Residuals) -> Tensor:
        assert self._second is not None
        stream = normed_residual(rows, self._second.probe.layer)
        if self._weights is None:  # during start-up's rehearsal
            self._weights = torch.tensor(self._second.probe.weights, device=stream.device)[:, None]
        return stream @ self._weights

    def reader(self, asked: Asked) -> Reader:
        prompt = functools.partial(asked.text_of, asked.prompt)
        probe = SecondOpinion(self._second, prompt) if self._second else None
        return Judging(asked, self._verdicts[asked], self._threshold(asked.options), probe)

    def forget(self, asked: Asked) -> None:
        if verdicts := self._verdicts.pop(asked, None):
            verdicts.close()

    def _threshold(self, options: Options) -> float:
        chosen = options.grounding_threshold
        return self._file.threshold if chosen is None else chosen
