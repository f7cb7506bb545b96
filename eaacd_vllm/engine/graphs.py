"""Runs work on a table of rows: from a CUDA graph if one was captured, else directly."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from vllm.distributed import parallel_state
from vllm.utils import torch_utils

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_ALIGNMENT = 4  # Triton compiles a kernel again for a line that starts off a 16-byte boundary

Column = tuple[int, ...]


class Job(NamedTuple):
    """Work on a table, int32 [lines, R] with a column a row, which costs one copy to the device."""

    kind: Hashable | None  # jobs of one kind share graphs; None is never captured
    columns: Sequence[Column]
    padding: Column
    compute: Callable[[Tensor], Any]  # if captured, it may read the table and fixed memory only
    load: Callable[[Tensor], Any] = lambda table: None  # fills fixed memory, outside any graph


def upload(columns: Sequence[Column], device: torch.device) -> Tensor:
    return torch_utils.async_tensor_h2d(_lines(columns), device)[:, : len(columns)]


def _lines(columns: Sequence[Column]) -> np.ndarray:
    aligned = [*columns, *[columns[-1]] * (-len(columns) % _ALIGNMENT)]
    flat = np.fromiter(itertools.chain.from_iterable(aligned), np.int32)  # quicker than `array`
    return flat.reshape(len(aligned), len(aligned[0])).T.copy()


class Graphs:
    """All graphs share their memory, results included, so a result lasts until the next run."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.device = device
        self.sizes = [size for size in _SIZES if size < max_rows] + [max_rows]
        self._tables: dict[tuple[int, ...], Tensor] = {}
        self._graphs: dict[tuple[Hashable, int], tuple[torch.cuda.CUDAGraph, Any]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def holds(self, kind: Hashable) -> bool:
        return (kind, self.sizes[-1]) in self._graphs

    def run(self, job: Job, replay: bool = True) -> Any:
        """The result may have padding rows after the job's own."""
        if not self.holds(job.kind):
            job.load(table := upload(job.columns, self.device))
            return job.compute(table)
        size = self.sizes[bisect.bisect_left(self.sizes, len(job.columns))]
        table = self._stage(job, size)
        if not replay:
            return job.compute(table)
        graph, result = self._graphs[job.kind, size]
        graph.replay()
        return result

    def capture(self, jobs: Sequence[Job], stream: torch.cuda.Stream) -> None:
        """Every size of each job, which has one row.

        `stream` must be the one that vLLM captured on: some kernels keep a workspace for each
        stream, and vLLM has locked those by now.
        """
        # Largest first, so that the smaller graphs fit in the memory that it leaves.
        work = [(job, size) for size in reversed(self.sizes) for job in jobs]
        # Kernels compile here. Under `graph_capture`, a sum over ranks would return garbage.
        for job, size in work:
            job.compute(self._stage(job, size))
        # Our own pool: in vLLM's, the main pass's hidden states are still live when we replay.
        pool = torch.cuda.graph_pool_handle()
        with parallel_state.graph_capture(self.device, stream):
            for job, size in work:
                table, graph = self._stage(job, size), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream):
                    result = tree_map(torch_utils.weak_ref_tensor, job.compute(table))
                self._graphs[job.kind, size] = graph, result

    def discard(self) -> None:
        self._graphs.clear()

    def _stage(self, job: Job, size: int) -> Tensor:
        lines = _lines([*job.columns, *[job.padding] * (size - len(job.columns))])
        if lines.shape not in self._tables:
            self._tables[lines.shape] = torch.empty(
                lines.shape, dtype=torch.int32, device=self.device
            )
        table = torch_utils.async_tensor_h2d(lines, out=self._tables[lines.shape])[:, :size]
        job.load(table)
        return table
