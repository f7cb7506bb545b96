"""The device's half of a step: turns planned rows into logits."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from vllm.utils import torch_utils

from eaacd_vllm.engine import plan
from eaacd_vllm.engine.counting import Counting
from eaacd_vllm.engine.graphs import Graphs
from eaacd_vllm.engine.jobs import Jobs
from eaacd_vllm.engine.method_inputs import Batch
from eaacd_vllm.engine.model import TappedModel
from eaacd_vllm.engine.observing import Observing, Shown, Source
from eaacd_vllm.engine.plan import PlannedRow, Segment
from eaacd_vllm.engine.sampling import StockSampler
from eaacd_vllm.engine.skipping import skipped_rows
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.methods.base import Contrast, Method, plausible
from eaacd_vllm.models import model_shape
from eaacd_vllm.models.observers import offered_observers
from eaacd_vllm.models.parts import rms_gains
from eaacd_vllm.options import ServerOptions

Constrain = Callable[
    [Tensor, Sequence[PlannedRow]], Tensor | None
]  # see `sampling.Constraints.apply`


class Decoder:
    def __init__(self, runner: Runner, server: ServerOptions) -> None:
        self.server, self.device = server, runner.device
        self.methods = offered_methods(model_shape(runner.vllm_config.model_config), server)
        observers = offered_observers(runner.vllm_config, server)
        layers = {layer for method in self.methods.values() for layer in method.residual_layers()}
        layers |= {layer for observer in observers.values() for layer in observer.residual_layers()}
        self.model = TappedModel(runner, server.declarations, sorted(layers))
        self.observing = Observing(observers, self.model.taps)
        self.sampler = StockSampler(runner)
        self.skip_bound = None
        may_skip = any(type(method).skip is not Method.skip for method in self.methods.values())
        if may_skip and self.model.head.is_linear:
            gains = rms_gains(self.model.parts.final_norm)  # no other norm gives the bound
            self.skip_bound = None if gains is None else self.model.head.skip_bound(gains)

        self.max_logits = runner.max_num_reqs * runner.decode_query_len  # rows, with any drafts
        # A call's memory grows with its rows; a second shadow pass costs more than a wider one.
        self.max_rows = min(128 if self.max_logits <= 128 else 256, runner.max_num_tokens)
        if self.model.uses_experts:
            self.max_rows = min(self.max_rows, self.model.final_layer.max_rows)
        self.max_requests = runner.max_num_reqs
        self.jobs = Jobs(self.model, self.methods, server, self.max_rows)
        self.graphs = Graphs(self.device, self.max_rows)
        self.counting = Counting(server.methods, runner.max_num_reqs, runner.decode_query_len)

    def run_weak_models(self, batch: Batch, segments: Sequence[Segment]) -> None:
        """Every token of their requests, sampled or not, since each extends a KV cache."""
        for name in self.jobs.weak:
            ours = (segment for segment in segments if segment.request.call.method == name)
            rows = [segment.row(position) for segment in ours for position in segment.positions]
            self.counting.shadow_tokens[name] += len(rows)
            if self.graphs.holds(name) and len(rows) <= max(self.max_rows, self.max_requests):
                # A request may read a prefix that another fills in this same step.
                rows.sort(key=lambda row: row.position)
                for start in range(0, len(rows), self.max_rows):
                    self.graphs.run(self.jobs.weak_pass(batch, rows[start : start + self.max_rows]))
            elif rows:
                self.graphs.run(self.jobs.weak_pass(batch, rows, static=False))

    def sample(
        self,
        batch: Batch,
        rows: Sequence[PlannedRow],
        stock: Callable[[], Tensor],
        size: int,
        constrain: Constrain,
    ) -> Tensor:
        """[`size` logits rows, V]: the methods' logits for `rows`, and `stock` ones elsewhere."""
        stock = functools.cache(stock)
        plain = [row for row in rows if not row.request.contrasts]
        if watched := [Shown(row, row.logits_row) for row in plain if row.request.observers]:
            self.observing.watch(watched, Source(stock(), stock(), {}))
        rows = self._not_skipped(batch, [row for row in rows if row.request.contrasts], stock)

        def logits_of(alike: Sequence[PlannedRow]) -> Tensor:
            contrast = self._contrast(batch, alike, constrain)
            self.counting.add_contrasted(alike, contrast)
            if shown := [Shown(row, at) for at, row in enumerate(alike) if row.request.observers]:
                source = Source(contrast.plain, contrast.logits, contrast.signals())
                self.observing.watch(shown, source)
            return contrast.logits

        return self._assemble(rows, logits_of, lambda row: row.logits_row, stock, size)

    def score(
        self, batch: Batch, rows: Sequence[PlannedRow], stock: Callable[[], Tensor], tokens: range
    ) -> Tensor:
        """The same for these `tokens` of the batch."""
        return self._assemble(
            [row for row in rows if row.token in tokens],
            lambda alike: self._contrast(batch, alike, lambda *_: None).logits,
            lambda row: row.token - tokens.start,
            stock,
            len(tokens),
        )

    def _not_skipped(
        self, batch: Batch, rows: Sequence[PlannedRow], stock: Callable[[], Tensor]
    ) -> Sequence[PlannedRow]:
        if self.skip_bound is None:
            return rows
        if not (skipped := skipped_rows(batch, rows, stock, self.skip_bound, self.max_rows)):
            return rows
        self.counting.add_skipped(skipped)
        if shown := [Shown(row, row.logits_row) for row in skipped if row.request.observers]:
            uncertainty = torch.zeros(len(stock()))
            places = [row.logits_row for row in skipped]
            uncertainty[places] = torch.tensor([*skipped.values()], dtype=torch.float32)
            source = Source(stock(), stock(), {"lambda": uncertainty}, skipped=True)
            self.observing.watch(shown, source)
        return [row for row in rows if row not in skipped]

    def _assemble(
        self,
        rows: Sequence[PlannedRow],
        logits_of: Callable[[Sequence[PlannedRow]], Tensor],
        place: Callable[[PlannedRow], int],
        stock: Callable[[], Tensor],
        size: int,
    ) -> Tensor:
        calls = list(plan.calls(rows, self.max_rows))
        if not calls:
            return stock()
        if len(calls[0]) == size:
            return logits_of(calls[0])[:size]
        if len(rows) < size:
            out = stock().float()
        else:
            out = torch.empty(size, self.model.head.vocab, dtype=torch.float32, device=self.device)
        for alike in calls:
            places = self._upload([place(row) for row in alike], torch.int64)
            out[places] = logits_of(alike)[: len(alike)]
        return out

    def _contrast(self, batch: Batch, rows: Sequence[PlannedRow], constrain: Constrain) -> Contrast:
        call, batch.shadow_tokens = rows[0].request.call, 0
        job = self.jobs.contrast(batch, rows)
        contrast = self.graphs.run(job)
        if self.graphs.holds(job.kind):  # a replay runs no Python, and its shadow takes every row
            batch.shadow_tokens = 0 if call.shadow == "none" else len(rows)
        self.counting.shadow_tokens[call.method] += batch.shadow_tokens
        self._cut_off(contrast, rows, constrain)
        return contrast

    def _cut_off(
        self, contrast: Contrast, rows: Sequence[PlannedRow], constrain: Constrain
    ) -> None:
        """In place, judging by the plain logits as the request's own constraints leave them."""
        cut = {index: row for index, row in enumerate(rows) if row.request.cutoff}
        if not cut:
            return
        which = slice(len(rows)) if len(cut) == len(rows) else self._upload([*cut], torch.int64)
        cutoffs = self._upload([row.request.cutoff for row in cut.values()], torch.float32)
        plain = judged = contrast.plain[which]
        allowed = None
        if (constrained := constrain(plain, [*cut.values()])) is not None:
            allowed = constrained > -math.inf
            judged = constrained.where(allowed, plain)
        keeps = self.methods[rows[0].request.call.method].keeps_implausible
        contrast.logits[which] = contrast.logits[which].where(
            plausible(judged, cutoffs, allowed), plain if keeps else -math.inf
        )

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return torch_utils.async_tensor_h2d(list(values), self.device, dtype)
