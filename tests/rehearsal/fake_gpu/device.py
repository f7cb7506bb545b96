"""The state of the fake GPU: its memory, its streams, and what was launched on it."""

import sys
import weakref
from collections import Counter
from typing import NamedTuple


class Launch(NamedTuple):
    name: str
    in_forward: bool  # of a model: the main pass, a shadow or a weak model
    in_graph: bool
    origin: str  # the innermost of our functions that led to it

    @classmethod
    def of(cls, name, in_graph):
        origin, frame = "", sys._getframe()
        while frame := frame.f_back:
            code = frame.f_code
            if code.co_name == "forward" and code.co_varnames[:2] == ("self", "input_ids"):
                return cls(name, True, in_graph, origin)
            if not origin and "/eaacd_" in code.co_filename:
                origin = f"{frame.f_globals['__name__']}.{code.co_name}"
        return cls(name, False, in_graph, origin)


class Memory:
    """PyTorch's allocator without fragmentation. A graph pool never gives memory back, and reuses
    a block only on the stream that first asked for it."""

    def __init__(self):
        self.total = 0
        self.mapped = 0  # the KV cache, which bypasses the allocator
        self.peak = 0
        self.live = Counter()  # by (pool, stream), or None outside a capture
        self.pools = Counter()  # the peaks of those
        self._storages = set()

    def track(self, storage, arena):
        if (key := storage._cdata) in self._storages:
            return
        size = storage.nbytes()
        self._storages.add(key)
        weakref.finalize(storage, self._free, key, size, arena)
        self.live[arena] += size
        self.peak = max(self.peak, self.allocated())
        if arena is not None:
            self.pools[arena] = max(self.pools[arena], self.live[arena])
        if self.free() < 0:
            raise MemoryError(f"The fake GPU is out of memory, by {-self.free():,} bytes.")

    def _free(self, key, size, arena):
        self._storages.remove(key)
        self.live[arena] -= size

    def allocated(self):
        return self.live.total()

    def reserved(self):
        return self.live[None] + self.pools.total()

    def free(self):
        return self.total - self.reserved() - self.mapped

    def reset_peak(self):
        self.peak = self.allocated()


class Device:
    def __init__(self):
        self._card = None
        self.memory = Memory()
        self.stream = None
        self.capture = None  # the graph that is being captured
        self.graphs = weakref.WeakSet()
        self.launches = []
        self.kernels = {}  # our Triton kernels: the first launch of each variant
        self.waits = 0  # times that the host has waited
        self.untracked = False
        self.skips = False  # whether every row is found certain, or none

    @property
    def card(self):
        if self._card is None:  # a `SystemExit`, because libraries swallow lesser errors here
            raise SystemExit("A module that is imported for all cards asked which card this is.")
        return self._card

    @card.setter
    def card(self, card):
        self._card, self.memory.total = card, card.memory_gib << 30

    def launch(self, name):
        log = self.launches if self.capture is None else self.capture.launches
        log.append(Launch.of(name, in_graph=self.capture is not None))

    def allocate(self, storage):
        if not self.untracked:
            arena = self.capture and (self.capture.pool(), self.stream.cuda_stream)
            self.memory.track(storage, arena)

    def synchronise(self, what="Waiting for the device", blocks=True):
        self.waits += blocks
        if self.capture is not None:
            raise RuntimeError(f"{what} is not allowed while a CUDA graph is captured.")
