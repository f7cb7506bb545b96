"""Counts what each method did to the tokens that were emitted, for /metrics."""

from collections.abc import Sequence

import torch
from numpy.typing import NDArray

from eaacd_kernels import tally
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.observers import metrics
from eaacd_vllm.observers.base import Asked, Numbers, Observer, Reader, Watched
from eaacd_vllm.options import Options

_TALLIED = ("changed_tokens", "lambda", "masked_tokens", "masked_rows", "entropy_tokens")
_COLUMNS = (*_TALLIED, "skipped_tokens", "shadow_tokens")


class Counters(Observer):
    def wants(self, options: Options, explained: bool) -> bool:
        return True

    def has_numbers(self, options: Options) -> bool:
        return options.decoding != PLAIN

    def watch(self, rows: Watched) -> Numbers:
        known = torch.tensor([(rows.skipped, tokens) for tokens in rows.shadow_tokens])
        uncertainty = rows.signal("lambda")
        assert uncertainty is not None
        if rows.skipped:  # all on the host, so a skipped step costs the device nothing more
            tallied = torch.zeros(len(known), len(_TALLIED))
            tallied[:, _TALLIED.index("lambda")] = uncertainty
            return tallied, known
        if (mask := rows.signal("mask")) is not None:
            mask = mask[:, : rows.length]
        flags = rows.signal("used_entropies")
        return tally(rows.logits, rows.plain, uncertainty, mask, flags), known

    def reader(self, asked: Asked) -> Reader:
        return _Counting(self.setup.served_name, asked.options.decoding)


class _Counting(Reader):
    def __init__(self, model: str, method: str) -> None:
        self._labels = model, method

    def add(self, tokens: Sequence[int], numbers: NDArray | None) -> None:
        metrics.counter("tokens", *self._labels).inc(len(tokens))
        if numbers is None:
            return
        for name, count in zip(_COLUMNS, numbers.sum(0).tolist(), strict=True):
            if count > 0:
                metrics.counter(name, *self._labels).inc(count)
