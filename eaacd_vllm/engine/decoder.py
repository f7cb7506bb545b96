"""The device's half of a step: turns planned rows into logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.utils import torch_utils
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.engine import plan
from eaacd_vllm.engine.counts import Counts, row_counts
from eaacd_vllm.engine.graphs import Graphs, Result
from eaacd_vllm.engine.model import TappedModel
from eaacd_vllm.engine.passes.weak import WeakPass, weak_model
from eaacd_vllm.engine.plan import Row, Span
from eaacd_vllm.engine.rows import Batch
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.engine.traces import PendingEntry
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.methods.base import plausible
from eaacd_vllm.models import model_shape
from eaacd_vllm.options import ServerOptions


class Decoder:
    def __init__(self, runner: Runner, server: ServerOptions) -> None:
        self.server, self.device = server, runner.device
        self.methods = offered_methods(model_shape(runner.vllm_config.model_config), server)
        layers = {layer for method in self.methods.values() for layer in method.residual_layers()}
        self.model = TappedModel(runner, sorted(layers))
        declared = server.declarations
        self.weak = {
            d.name: weak_model(self.model, server, d) for d in declared if d.has_weak_model
        }
        head = self.model.head
        if any(d.experts for d in declared):
            head.factor  # noqa: B018  Built now, while vLLM is still counting memory.

        # A call's memory grows with its rows; a second shadow pass costs more than a wider one.
        self.max_rows = min(128 if runner.max_num_reqs <= 128 else 256, runner.max_num_tokens)
        self.graphs = Graphs(self.methods, head.weight, self.max_rows, runner.max_model_len)
        self.counts = Counts(self.methods, self.device)
        self._logits = head.weight.new_empty(
            (max(self.max_rows, runner.max_num_reqs), head.vocab), dtype=torch.float32
        )

    def run_weak_models(self, batch: Batch, spans: Sequence[Span]) -> None:
        """Every token of their requests, sampled or not, since each extends a KV cache."""
        for name, weak in self.weak.items():
            ours = [span for span in spans if span.request.options.decoding == name]
            rows = [span.row(position) for span in ours for position in span.positions]
            if not rows:
                continue
            lines = [(r.token, r.sequence, r.position, r.request.rank) for r in rows]
            table = self._upload(lines, torch.int64).T
            tokens, requests, positions, ranks = (line.contiguous() for line in table)
            # All in one pass: a request may read a prefix that another fills in this same step.
            side = WeakPass(batch.caches, weak.twins, requests, positions, ranks)
            hidden = weak.run(side, batch.input_ids[tokens])
            batch.weak_logits[name] = _logits_by_token(weak.module, hidden, tokens)
            self.counts.on_host[name]["shadow_tokens"] += len(rows)

    def logits(
        self,
        batch: Batch,
        hidden: Tensor,
        rows: Sequence[Row],
        stock_logits: Callable[[], Tensor],
        *,
        size: int,
        first_token: int | None = None,
        allowed: Tensor | None = None,
        traced: dict[Row, PendingEntry] | None = None,
    ) -> Tensor:
        """[`size`, V]: the methods' logits at `rows`, and vLLM's own elsewhere.

        There is one row per token from `first_token` when scoring, and else one per request.
        """
        sampling = first_token is None
        out = self._logits[:size]
        if len(rows) < size:
            out.copy_(stock_logits())
        for alike in plan.calls(rows, self.max_rows):
            call, count = alike[0].request.call, len(alike)
            places = [r.sequence if first_token is None else r.token - first_token for r in alike]
            result = self.graphs.run(call, batch, hidden, plan.table(alike))
            if any(row.request.options.cutoff for row in alike):
                result = self._cut_off(result, alike, places, allowed)
            self._count(batch, result, alike, sampling)
            if traced is not None:
                with gpu_sync_allowed():
                    for index, row in enumerate(alike):
                        if row.request.trace is not None:
                            traced[row] = PendingEntry(row.request.trace, result.contrast, index)

            if count == size:  # the usual decode step
                return result.contrast.logits[:count]
            out[self._upload(places, torch.int64)] = result.contrast.logits[:count]
        return out

    def _cut_off(
        self, result: Result, rows: Sequence[Row], places: list[int], allowed: Tensor | None
    ) -> Result:
        contrast, count = result.contrast, len(rows)
        cutoffs = self._upload([row.request.options.cutoff for row in rows], torch.float32)
        if allowed is not None:
            allowed = allowed[self._upload(places, torch.int64)]
        logits, plain = contrast.logits[:count], contrast.plain[:count]
        keeps = self.methods[rows[0].request.call.method].keeps_implausible
        logits.copy_(
            logits.where(plausible(plain, cutoffs, allowed), plain if keeps else -math.inf)
        )
        return Result(contrast, row_counts(contrast))

    def _count(self, batch: Batch, result: Result, rows: Sequence[Row], sampling: bool) -> None:
        call = rows[0].request.call
        if sampling and call.method != PLAIN:
            self.counts.add(call.method, result.counts[: len(rows)])
        shadow_tokens, batch.shadow_tokens = batch.shadow_tokens, 0
        if self.graphs.is_static(call):  # a replay runs no Python, and a shadow takes every row
            shadow_tokens = 0 if rows[0].request.shadow == "none" else len(rows)
        self.counts.on_host[call.method]["shadow_tokens"] += shadow_tokens

    def _upload(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        return torch_utils.async_tensor_h2d(values, self.device, dtype)


def _logits_by_token(module: Any, hidden: Tensor, tokens: Tensor) -> Callable[[Tensor], Tensor]:
    """`hidden` has a row for each of `tokens`, which ascend."""
    return lambda wanted: module.compute_logits(hidden[torch.searchsorted(tokens, wanted)])
