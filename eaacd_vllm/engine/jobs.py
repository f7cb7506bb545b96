"""The two kinds of work that may run in a CUDA graph: a method's call, and a weak model's pass.

Padding repeats the last row's place, so it reads no other expert and no other page.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size

from eaacd_kernels import uses_triton
from eaacd_vllm.engine.graphs import Job
from eaacd_vllm.engine.method_inputs import Batch, MethodInputs
from eaacd_vllm.engine.model import TappedModel
from eaacd_vllm.engine.plan import PlannedRow
from eaacd_vllm.engine.side_passes.weak import weak_model
from eaacd_vllm.methods.base import Contrast, Method
from eaacd_vllm.options import ServerOptions

# Ranks sum attention weights over a graph's whole length, so short contexts get their own.
_SHORT = 4096


class Jobs:
    def __init__(
        self, model: TappedModel, methods: dict[str, Method], server: ServerOptions, max_rows: int
    ) -> None:
        self.model, self.methods = model, methods
        self.longest = model.config.model_config.max_model_len  # vLLM may lower it after capture
        self.weak = {
            d.name: weak_model(model, server, d) for d in server.declarations if d.has_weak_model
        }
        self._hidden = model.head.weight.new_zeros(max_rows, model.head.weight.shape[1])

    def is_static(self, row: PlannedRow) -> bool:
        call = row.request.call
        may_capture = uses_triton(self._hidden.device) and not call.adapter
        return may_capture and self.methods[call.method].is_static(call.variant)

    def lengths(self, row: PlannedRow) -> list[int]:
        """The context lengths that a static call has graphs for."""
        sums = row.request.options.declaration.attention and row.request.call.shadow != "none"
        short = sums and get_tensor_model_parallel_world_size() > 1 and self.longest > _SHORT
        return [_SHORT, self.longest] if short else [self.longest]

    def each_kind(self, batch: Batch, rows: Sequence[PlannedRow]) -> Iterator[Job]:
        """Every kind of job that the call of `rows` can cause, to capture and to check."""
        if rows[0].request.call.method in self.weak:
            yield self.weak_pass(batch, rows)
        for length in self.lengths(rows[0]) if self.is_static(rows[0]) else [0]:
            yield self.contrast(batch, rows, length)

    def contrast(self, batch: Batch, rows: Sequence[PlannedRow], length: int = 0) -> Job:
        """`rows` share a call. `length` is the least context length to allow for."""
        last = rows[-1]
        call, declared = last.request.call, last.request.options.declaration
        kind, length = None, max(length, 1 + max([row.position for row in rows]))
        length = min(length, self.longest)  # with drafts, a row's position is only an upper bound
        if self.is_static(last):
            length = min(limit for limit in self.lengths(last) if limit >= length)
            kind = call, length

        def load(table: Tensor) -> None:
            self.model.adapters.use(call.adapter, table.shape[1])
            torch.index_select(batch.hidden, 0, table[0], out=self._hidden[: table.shape[1]])

        def compute(table: Tensor) -> Contrast:
            batch.caches.forget_tables()  # each graph must derive its own
            hidden, weak = self._hidden[: table.shape[1]], self.weak.get(call.method)
            tokens, requests, slots = table[:3]
            places = tokens, requests, batch.positions_of(tokens), slots
            view = MethodInputs(batch, declared, weak, hidden, length, *places)
            return self.methods[call.method](view, table[3:].view(torch.float32), call.variant)

        columns = [(row.token, row.sequence, row.request.slot, *row.settings) for row in rows]
        padding = (*last.place, last.request.slot, *last.request.padding)
        return Job(kind, columns, padding, compute, load)

    def weak_pass(self, batch: Batch, rows: Sequence[PlannedRow], static: bool = True) -> Job:
        """`rows` share a method."""
        method = rows[0].request.call.method

        def compute(table: Tensor) -> Tensor:
            batch.caches.forget_tables()
            positions = batch.positions_of(table[0])
            return self.weak[method].run(batch.caches, batch.input_ids, positions, table)

        columns = [(*row.place, row.request.rank) for row in rows]
        return Job(method if static else None, columns, columns[-1], compute)
