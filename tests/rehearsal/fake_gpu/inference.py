"""A quicker `FakeTensorMode`, for a start-up's few hundred thousand operations.

PyTorch still works out every result, but once for each operation and layout of its arguments.
"""

import functools

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

_DEVICE = torch.ops.prim.device.default
_CUDA, _META = torch.device("cuda:0"), torch.device("meta")


def _layout(value):
    if isinstance(value, Tensor):
        return value.device, value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_layout, value))
    return type(value), value


class RememberingMode(FakeTensorMode):
    avoid_device_init = True

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.cache_enabled = False
        self._results = {}
        self._attributes = vars(FakeTensor(self, torch.empty(0, device=_META), _CUDA))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is _DEVICE and isinstance(args[0], FakeTensor):
            return _META if self.in_kernel_invocation else args[0].fake_device
        return self.dispatch(op, types, args, kwargs or {})

    def infer(self, op, types, args, kwargs):
        if op.is_view and isinstance(args[0], FakeTensor):
            with in_kernel_invocation_manager(self):
                view = op(*args, **kwargs)
            fake = functools.partial(self._fake, device=args[0].device)
            return fake(view) if isinstance(view, Tensor) else list(map(fake, view))
        key = op, _layout(args), _layout(tuple(kwargs.items()))
        if make := self._results.get(key):
            return make(args)
        result = FakeTensorMode.dispatch(self, op, types, args, kwargs)
        if torch.Tag.inplace_view not in op.tags and "out" not in kwargs:
            self._results[key] = self._recipe(result, args)
        return result

    def _recipe(self, result, args):
        if result is None:
            return lambda _: None
        if args and result is args[0]:
            return lambda args: args[0]
        if not isinstance(result, FakeTensor) or any(
            isinstance(x, FakeTensor) and torch._C._is_alias_of(x, result) for x in args
        ):
            return None
        layout, dtype, device = (result.shape, result.stride()), result.dtype, result.device
        return lambda _: self._fake(torch.empty_strided(*layout, dtype=dtype, device=_META), device)

    def _fake(self, meta, device):
        if isinstance(meta, FakeTensor):
            return meta
        fake = Tensor._make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
        )
        vars(fake).update(self._attributes, _fake_device=device)
        return fake
