"""Supplies Python functions as the `torch.ops._C` kernels of vLLM's CPU build.

Names and positional arguments are fixed by vLLM's `_cpu_ops.py`, used here or not.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
# NumPy and Numba lack the narrow floats, so they get the bits. The sign tells 16-bit ones apart.
_BITS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_BITS |= {torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}


def op(function: _Function) -> _Function:
    """As a plain attribute: a trip through PyTorch's dispatcher takes longer than most of them."""
    setattr(torch.ops._C, function.__name__, function)
    return function


def as_array(tensor: Tensor) -> NDArray:
    return (tensor.view(_BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor).numpy()


def spans(per_request: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """For each request of the batch: its value in `per_request`, first token and end token."""
    starts = query_start_loc.tolist()
    return zip(per_request.tolist(), starts, starts[1:], strict=False)
