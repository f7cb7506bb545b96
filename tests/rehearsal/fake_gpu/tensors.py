"""CUDA tensors are PyTorch's fake ones. Host tensors stay real, since vLLM plans with them."""

import functools

import torch
import torch.utils._device
from torch._C import DispatchKey
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor

from tests.rehearsal.fake_gpu.inference import RememberingMode

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_ALLOCATIONS |= {aten.new_empty_strided, aten._unsafe_view}  # the last is a view but for autograd


class FakeCuda(RememberingMode):
    """What the host reads from the device is always valid: 1 for a count or a verdict, and 0 in
    a table, which holds token ids or indices."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.bodies = {}  # for ops that PyTorch cannot infer the result of
        self._inferring = False

    def dispatch(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._inferring or op.namespace == "prim":
            return super().dispatch(op, types, args, kwargs)
        leaves = _leaves([*args, *kwargs.values()])
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        fakes = [x for x in tensors if isinstance(x, FakeTensor)]
        if not fakes and not any(isinstance(x, torch.device) and x.type == "cuda" for x in leaves):
            return self._on_host(op, args, kwargs)
        if (key := _runs_other_ops(op)) is not None:
            with self:
                return op._op_dk(key, *args, **kwargs)
        queued = kwargs.get("non_blocking") or (op is aten.copy_.default and any(args[2:]))
        if (answer := self._read(op, args, kwargs)) is not None:
            self.device.synchronise("Reading a value on the host", blocks=not queued)
            return answer
        if any(x.dim() and not isinstance(x, FakeTensor) for x in tensors):
            self.device.synchronise(f"Passing a host tensor to {op}", blocks=not queued)
        return self._on_device(op, types, args, kwargs, fakes)

    def _on_host(self, op, args, kwargs):
        if op.overloadpacket in (aten.pin_memory, aten._pin_memory):
            return args[0]
        if op.overloadpacket is aten.is_pinned:
            return True
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        return op(*args, **kwargs)

    def _read(self, op, args, kwargs):
        if op is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if op is aten.nonzero.default:
            with self:
                return args[0].new_empty(1, args[0].dim(), dtype=torch.int64)
        if op in (aten.equal.default, aten.allclose.default):
            return True
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            dtype = kwargs.get("dtype") or args[0].dtype
            return self._fill(torch.empty(args[0].shape, dtype=dtype, device="cpu"))
        if op is aten.copy_.default and not isinstance(args[0], FakeTensor):
            return self._fill(args[0])
        return None

    def _fill(self, host):
        if host.dim() == 1 and host.is_floating_point():
            return host.fill_(0 if self.device.skips else -1)  # as `skippable` answers
        return host.fill_(host.dim() < 2)

    def _on_device(self, op, types, args, kwargs, inputs):
        self._inferring = True
        try:
            if (body := self.bodies.get(op._schema.name)) is not None:
                with self:
                    result = body(*args, **kwargs)
            else:
                result = self.infer(op, types, args, kwargs)
        finally:
            self._inferring = False
        if _only_refers(op):
            return result
        old = {x.untyped_storage()._cdata for x in inputs}
        for x in _leaves([result]):
            if isinstance(x, FakeTensor):
                x.constant = None
                if x.untyped_storage()._cdata not in old:
                    self.device.allocate(x.untyped_storage())
        if op.overloadpacket not in _ALLOCATIONS:
            self.device.launch(op._schema.name)
        return result


def _leaves(values):
    return [x for v in values for x in (v if isinstance(v, list | tuple) else (v,))]


@functools.cache
def _only_refers(op):
    return op.is_view or torch.Tag.inplace_view in op.tags or op.name() == "_C::weak_ref_tensor"


@functools.cache
def _runs_other_ops(op):
    """The kernel to step into, for an op that is no launch itself: one of vLLM's that is written
    in Python, or one of PyTorch's that is made of others, as `to` and `linear` are."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has(DispatchKey.CUDA):
        return DispatchKey.CUDA if op.namespace == "vllm" else None
    composite = DispatchKey.CompositeImplicitAutograd
    return composite if has(composite) else None


def _address(tensor):
    """Distinct for each storage, and aligned as the allocator's are: Triton specialises on that."""
    return (tensor.untyped_storage()._cdata << 12) + tensor.storage_offset() * tensor.itemsize


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls, "cpu")


def install(device):
    torch.Generator = _Generator
    torch.utils._device._device_constructors()  # remembers the real `torch.tensor`
    from_data = torch.tensor  # pins without dispatching
    torch.tensor = lambda *args, pin_memory=False, **kwargs: from_data(*args, **kwargs)
    torch.Tensor.pin_memory = lambda tensor: tensor
    fake_tensor.init_gpu_context = lambda _: None
    FakeTensor.data_ptr = _address
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    return FakeCuda(device)
