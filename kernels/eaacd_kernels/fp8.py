"""FP8 numbers, by integer arithmetic on their bytes: Triton has no e4m3 type before sm_89."""

import torch
import triton
import triton.language as tl
from torch import Tensor

DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# What the kernels take as `FP8`. They take 0 for any other dtype.
EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


def encode(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """`x` as a cache of this dtype stores it."""
    if dtype not in EXPONENT_BITS:
        return x
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype)


def decode(stored: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    return stored.to(dtype) * scale if stored.dtype in EXPONENT_BITS else stored


def as_bytes(stored: Tensor) -> Tensor:
    return stored.view(torch.uint8) if stored.dtype in EXPONENT_BITS else stored


@triton.jit
def widen(stored: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Bytes to float32, through the float16 that has the same sign, exponent and mantissa."""
    bits = stored.to(tl.uint16)
    half = (bits & 0x80) << 8 | (bits & 0x7F) << (3 + FP8)
    rebias: tl.constexpr = 2.0 ** (16 - 2 ** (FP8 - 1))
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * rebias


@triton.jit
def rounded(x: tl.tensor, scale: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """`decode(encode(x))` in float32."""
    if FP8:
        largest: tl.constexpr = 448.0 if FP8 == 4 else 57344.0
        x = tl.minimum(tl.maximum(tl.div_rn(x, scale), -largest), largest)
        exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23 & 0xFF, 129 - 2 ** (FP8 - 1))
        # A float32 whose last bit is worth FP8's step at x, so adding it rounds half to even.
        coarse = ((exponent + 16 + FP8) << 23 | 1 << 22).to(tl.float32, bitcast=True)
        x = (x + coarse - coarse) * scale
    return x
