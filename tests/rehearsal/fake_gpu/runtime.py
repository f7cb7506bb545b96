"""`torch.cuda` and `torch.accelerator`: the card, its memory, streams, events and graphs."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import torch

_handles = itertools.count(1)


def _nothing(*args, **kwargs):
    return None


def _answer(value):
    return lambda *args, **kwargs: value


def install(device):
    memory = device.memory

    def properties(*_):
        card = device.card
        return SimpleNamespace(
            name=card.name,
            major=card.sm // 10,
            minor=card.sm % 10,
            total_memory=memory.total,
            multi_processor_count=card.multiprocessors,
            shared_memory_per_block_optin=card.shared_kib << 10,
            is_integrated=False,
        )

    def stats(*_):
        return {
            "allocated_bytes.all.current": memory.allocated(),
            "allocated_bytes.all.peak": memory.peak,
            "reserved_bytes.all.current": memory.reserved(),
            "reserved_bytes.all.peak": max(memory.peak, memory.reserved()),
        }

    both = {
        "is_available": _answer(True),
        "device_count": _answer(2),
        "synchronize": lambda *_: device.synchronise(),
        "empty_cache": _nothing,
        "memory_stats": stats,
        "memory_allocated": lambda *_: memory.allocated(),
        "memory_reserved": lambda *_: memory.reserved(),
        "max_memory_allocated": lambda *_: memory.peak,
        "max_memory_reserved": lambda *_: stats()["reserved_bytes.all.peak"],
        "reset_peak_memory_stats": lambda *_: memory.reset_peak(),
        "current_stream": lambda *_, **__: device.stream,
        "set_stream": lambda stream: setattr(device, "stream", stream),
    }
    vars(torch.accelerator).update(
        both,
        current_accelerator=_answer(torch.device("cuda")),
        current_device_index=_answer(0),
        set_device_index=_nothing,
        get_memory_info=lambda *_: (memory.free(), memory.total),
    )
    vars(torch.cuda).update(
        both,
        _lazy_init=_nothing,
        _device_count_nvml=_answer(2),
        _exchange_device=_answer(0),
        _maybe_exchange_device=_answer(0),
        current_device=_answer(0),
        set_device=_nothing,
        get_device_properties=properties,
        get_device_capability=lambda *_, **__: divmod(device.card.sm, 10),
        get_device_name=lambda *_: device.card.name,
        mem_get_info=torch.accelerator.get_memory_info,
        set_per_process_memory_fraction=_nothing,
        manual_seed_all=_nothing,
        get_rng_state=_nothing,
        set_rng_state=_nothing,
        is_current_stream_capturing=lambda: device.capture is not None,
        graph_pool_handle=lambda: (0, next(_handles)),
    )
    _install_streams(device)
    _install_graphs(device)


def _install_streams(device):
    class Event:
        __init__ = record = wait = _nothing
        query = _answer(True)

        def synchronize(self):
            device.synchronise()

    class Stream(Event):
        wait_stream = wait_event = _nothing

        def __init__(self, *args, **kwargs):
            self.cuda_stream = self.stream_id = self.native_handle = next(_handles)
            self.device, self.device_index = torch.device("cuda:0"), 0

        def record_event(self, event=None):
            return event or Event()

        def __enter__(self):
            self.previous = device.stream
            torch.cuda.set_stream(self)  # which vLLM wraps, to know the stream without asking
            return self

        def __exit__(self, *exception):
            torch.cuda.set_stream(self.previous)

    @contextmanager
    def on_stream(stream):
        previous = device.stream
        torch.cuda.set_stream(stream or previous)
        try:
            yield
        finally:
            torch.cuda.set_stream(previous)

    device.stream = Stream()
    vars(torch).update(Stream=Stream, Event=Event)
    vars(torch.cuda).update(
        Stream=Stream, Event=Event, stream=on_stream, default_stream=_answer(device.stream)
    )
    torch.Tensor.record_stream = _nothing


def _install_graphs(device):
    class Graph:
        def __init__(self, pool=None):
            self.launches, self._pool = [], pool

        def pool(self):
            return self._pool

        def replay(self):
            device.launches += self.launches

    default_stream = torch.cuda.Stream()

    @contextmanager
    def capture(graph, pool=None, stream=None, **options):
        device.synchronise("Starting a capture")
        graph._pool = pool or torch.cuda.graph_pool_handle()
        with torch.cuda.stream(stream or default_stream):
            device.capture = graph
            try:
                yield
            finally:
                device.capture = None
        device.graphs.add(graph)

    vars(torch.cuda).update(CUDAGraph=Graph, graph=capture)
