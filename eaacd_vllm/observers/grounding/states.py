"""Each sentence's mean hidden states, from which `eaacd tune --grounding` fits its probe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.base import Asked, Observer, Reader, Residuals, normed_residual
from eaacd_vllm.observers.grounding.sentences import split
from eaacd_vllm.observers.grounding.token_rows import TokenRows
from eaacd_vllm.observers.grounding.words import sentence_terms, terms, text_features
from eaacd_vllm.observers.spans import Spans
from eaacd_vllm.options import Options

MOST_TOKENS = 2048  # their states wait on the device until the whole message is read


class States(Observer):
    """Only the route that reads a message back asks for it. It gives the server's `risk_layers`."""

    reads_text = True

    def residual_layers(self) -> Sequence[int]:
        return self.setup.server.startup.risk_layers

    def wants(self, options: Options, explained: bool) -> bool:
        return False

    def has_numbers(self, options: Options) -> bool:
        return bool(self.residual_layers())

    def check(self, asked: Asked) -> None:
        if not self.residual_layers():
            raise UserError("hidden_means needs risk_layers in the server's --decoding-config.")
        if asked.read_back > MOST_TOKENS:
            raise UserError(
                f"hidden_means takes a message of up to {MOST_TOKENS:,} tokens, "
                f"not {asked.read_back:,}."
            )

    def watch(self, rows: Residuals) -> Tensor:
        return torch.cat([normed_residual(rows, layer) for layer in self.residual_layers()], 1)

    def reader(self, asked: Asked) -> Reader:
        return _Averaging(self.residual_layers(), terms(asked.prompt_text()))


class _Averaging(Reader):
    def __init__(self, layers: Sequence[int], prompt_terms: set[str]) -> None:
        self._layers, self._prompt_terms = layers, prompt_terms
        self._rows, self._text = TokenRows(), ""

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        self._rows.add(numbers)

    def add_text(self, tokens: range, text: str) -> None:
        self._rows.add_text(tokens, text)
        self._text += text

    def fields(self) -> dict[str, Any]:
        sentences = Spans()
        for sentence in (each for each in split(self._text) if each.kind != "code"):
            text, mean = self._text[sentence.start : sentence.end], self._rows.mean(sentence)
            assert mean is not None  # every token of a message is read
            by_layer = np.nan_to_num(mean).reshape(len(self._layers), -1).tolist()
            sentences.add(
                sentence.start,
                text,
                hidden_means=dict(zip(self._layers, by_layer, strict=True)),
                text_features=text_features(sentence_terms(text), self._prompt_terms),
            )
        return {"sentences": sentences}
