"""A stand-in for CUDA graphs on CPU tensors, installed as a vLLM plugin.

As on a GPU, a capture runs Python once and no kernel, and a replay runs the recorded operations on
the recorded memory with the recorded numbers. It cannot show streams, pools or collectives.
"""

import contextlib
import logging
import math
import weakref

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ENTRY_POINTS = {"vllm.general_plugins": {"replay": "tests.rehearsal.replay:install"}}
logger = logging.getLogger("vllm.replay")
aten = torch.ops.aten
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    capturing = None
    everyone = weakref.WeakSet()

    def __init__(self):
        super().__init__()
        self.tape, self.results, self.replayed = [], [], False
        Graph.everyone.add(self)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if key := _python_inside(op):
            with self:
                return op._op_dk(key, *args, **kwargs)
        if _waits(op, args):
            raise RuntimeError(f"{op} is not permitted while a stream is capturing.")
        out = op(*args, **kwargs)
        if not op.is_view:
            self.tape.append((op, args, kwargs, out))
        return out

    def replay(self):
        if not self.replayed:
            self.replayed = True
            logger.info("Replayed a graph of %d rows.", len(self.results[0]))
        for result in (result for graph in Graph.everyone for result in graph.results):
            if result.is_floating_point():  # graphs that share a pool overwrite each other's
                result.fill_(math.nan)
        for op, args, kwargs, out in self.tape:
            fresh = op(*args, **kwargs)
            for old, new in zip(tree_leaves(out), tree_leaves(fresh), strict=False):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _python_inside(op):
    """How to open an operation whose body runs at capture only."""
    if op.namespace == "vllm":
        return DispatchKey.CPU
    composite = DispatchKey.CompositeImplicitAutograd
    if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), composite
    ):
        return composite
    return None


def _waits(op, args):
    if op.overloadpacket in (aten.index, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    from_host = op is aten.lift_fresh.default and args[0].dim() > 0
    return from_host or bool(_WAITS & set(op.tags))


@contextlib.contextmanager
def _capture(graph, pool, stream):
    Graph.capturing = graph
    try:
        with graph:
            yield
    finally:
        Graph.capturing = None


def _weak_reference(result):
    if isinstance(result, torch.Tensor):
        Graph.capturing.results.append(result)
    return result


def _record_launches():
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import KernelInterface

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            if Graph.capturing:
                return Graph.capturing.tape.append((launch, args, kwargs, None))
            return KernelInterface.__getitem__(kernel, grid)(*args, **kwargs)

        return launch

    InterpretedFunction.__getitem__ = launcher


def install():
    from vllm.distributed import parallel_state
    from vllm.utils import torch_utils
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner
    from vllm.v1.worker.cpu_worker import CPUWorker

    from eaacd_vllm.cpu import layer_ops, weights
    from eaacd_vllm.cpu.platform import TorchCpuPlatform

    if torch.cuda.CUDAGraph is Graph:
        return

    def warm_up_and_capture(worker, warm_up=CPUWorker.compile_or_warm_up_model):
        logger.info("Async scheduling: %s.", worker.scheduler_config.async_scheduling)
        times = warm_up(worker)
        worker.model_runner.capture_model()  # as the GPU's worker does
        return times

    def keep_async_scheduling(config, update=TorchCpuPlatform.check_and_update_config):
        """A GPU's default, which vLLM's CPU platform turns off."""
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    TorchCpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
    # A tape sees only PyTorch's operations, as a compiler does.
    layer_ops._is_left_to_vllm, weights._product = lambda *_: True, weights._traceable
    _record_launches()
    vars(torch.cuda).update(CUDAGraph=Graph, graph=_capture, graph_pool_handle=object)
    torch_utils.weak_ref_tensor = _weak_reference
    parallel_state.graph_capture = lambda device, stream: contextlib.nullcontext()
    CPUModelRunner.needs_cudagraph_capture = lambda runner: True
    CPUWorker.compile_or_warm_up_model = warm_up_and_capture
