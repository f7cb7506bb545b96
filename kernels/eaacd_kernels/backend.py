"""Chooses between a kernel and its twin."""

import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_UPCAST = tl.constexpr(INTERPRETED)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or INTERPRETED


def dispatch(
    kernel: Callable[_Arguments, _Result], twin: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    """Pick by the device of the first argument."""

    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        first: Any = args[0]
        return (kernel if uses_triton(first.device) else twin)(*args, **kwargs)

    run.__doc__ = twin.__doc__
    return run


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, with float32 inputs kept at full precision."""
    if _UPCAST:  # the interpreter multiplies bfloat16's bit patterns as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
