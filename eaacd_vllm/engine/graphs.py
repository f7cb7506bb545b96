"""Runs a method on a table of rows: from a CUDA graph if one was captured, else directly."""

import bisect
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from vllm.distributed.parallel_state import graph_capture
from vllm.utils import torch_utils

from eaacd_kernels import uses_triton
from eaacd_vllm.engine.counts import row_counts
from eaacd_vllm.engine.rows import Batch, EngineRows
from eaacd_vllm.methods.base import Contrast, Method

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
PLACES = 3  # a table's first lines: token, request and position. The method's settings follow.


class Call(NamedTuple):
    """Rows with equal calls run together."""

    method: str
    variant: Hashable


class Result(NamedTuple):
    contrast: Contrast
    counts: Tensor  # [R, counters]


class Graphs:
    """A table is int32 [PLACES + settings, R], with each setting's float32 bits, so that a step
    costs one copy to the device. A result lasts until the next run."""

    def __init__(
        self, methods: dict[str, Method], like: Tensor, max_rows: int, length: int
    ) -> None:
        self.methods, self.length = methods, length
        self.sizes = [size for size in _SIZES if size < max_rows] + [max_rows]
        self.hidden = like.new_zeros(max_rows, like.shape[-1])
        self._tables: dict[tuple[int, ...], Tensor] = {}
        self._outputs: dict[Hashable, Tensor] = {}
        self._graphs: dict[tuple[Call, int], tuple[torch.cuda.CUDAGraph, Result]] = {}
        self._pool: Any = None

    def is_static(self, call: Call) -> bool:
        return uses_triton(self.hidden.device) and self.methods[call.method].is_static(call.variant)

    def run(self, call: Call, batch: Batch, hidden: Tensor, table: np.ndarray) -> Result:
        """`hidden` is the whole batch's. The result may have padding rows after the table's."""
        if not self.is_static(call):
            on_device = torch_utils.async_tensor_h2d(table, self.hidden.device)
            length = int(table[PLACES - 1].max()) + 1
            return self._compute(call, batch, hidden[on_device[0]], on_device, length)

        size = self.sizes[bisect.bisect_left(self.sizes, table.shape[1])]
        on_device = self._stage(table, size)
        torch.index_select(hidden, 0, on_device[0], out=self.hidden[:size])
        if captured := self._graphs.get((call, size)):
            graph, result = captured
            graph.replay()
            return result
        return self._compute_static(call, batch, on_device)

    def capture(self, call: Call, batch: Batch, row: np.ndarray) -> None:
        """Capture every size, with `row`, a table of one, in each place."""
        # Our own pool: in vLLM's, the main pass's hidden states are still live when we replay.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with graph_capture(self.hidden.device) as context:
            for size in reversed(self.sizes):  # smaller graphs fit in the largest one's memory
                table = self._stage(row, size)
                self._compute_static(call, batch, table)  # compiles kernels, allocates outputs
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._pool, context.stream):
                    result = self._compute_static(call, batch, table)
                self._graphs[call, size] = graph, result

    def count(self) -> int:
        return len(self._graphs)

    def discard(self) -> None:
        self._graphs.clear()
        self._pool = None

    def _stage(self, table: np.ndarray, size: int) -> Tensor:
        # Padding repeats the last row, so it reads no other expert and no other page.
        padded = table[:, np.minimum(np.arange(size), table.shape[1] - 1)].copy()
        if padded.shape not in self._tables:
            self._tables[padded.shape] = self.hidden.new_empty(padded.shape, dtype=torch.int32)
        return torch_utils.async_tensor_h2d(padded, out=self._tables[padded.shape])

    def _compute_static(self, call: Call, batch: Batch, table: Tensor) -> Result:
        """Reads and writes fixed memory only. All graphs share their output buffers."""
        size = table.shape[1]
        batch.caches.forget_tables()  # each graph must derive its own
        leaves, structure = tree_flatten(
            self._compute(call, batch, self.hidden[:size], table, self.length)
        )
        for index, leaf in enumerate(leaves):
            key = (index, leaf.shape[1:], leaf.dtype)
            if key not in self._outputs:
                self._outputs[key] = leaf.new_empty(len(self.hidden), *leaf.shape[1:])
            leaves[index] = self._outputs[key][:size].copy_(leaf)
        return tree_unflatten(leaves, structure)

    def _compute(
        self, call: Call, batch: Batch, hidden: Tensor, table: Tensor, length: int
    ) -> Result:
        tokens, requests, positions = (line.long() for line in table[:PLACES])
        rows = EngineRows(batch, call.method, hidden, tokens, requests, positions, length)
        settings = table[PLACES:].view(torch.float32)
        contrast = self.methods[call.method](rows, settings, call.variant)
        return Result(contrast, row_counts(contrast))
