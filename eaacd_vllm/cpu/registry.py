"""Registers Python functions as the `torch.ops._C` kernels of vLLM's CPU build.

Names and positional arguments are fixed by vLLM's `_cpu_ops.py`, used here or not.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.library import Library, infer_schema

_LIBRARY = Library("_C", "FRAGMENT")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def op(*mutates: str) -> Callable[[_Function], _Function]:
    """Define the op named after the function, which writes to the arguments in `mutates`."""

    def register(function: _Function) -> _Function:
        name = function.__name__
        _LIBRARY.define(name + infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, function, "CPU" if mutates else "CompositeExplicitAutograd")
        return function

    return register


def spans(per_request: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, int, int]]:
    """For each request of the batch: its value in `per_request`, first token and end token."""
    starts = query_start_loc.tolist()
    return zip(per_request.tolist(), starts, starts[1:], strict=False)
