"""What each row adds to the server's counters."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_BLOCK = 8192


def tally_torch(
    logits: Tensor, plain: Tensor, uncertainty: Tensor, mask: Tensor | None, flags: Tensor | None
) -> Tensor:
    """[R, 5]: whether the top token changed, λ, the size of `mask` [R, L], whether that is above
    0, and `flags` [R]."""
    changed = logits.argmax(-1) != plain.argmax(-1)
    zeros = torch.zeros_like(changed)
    masked = zeros if mask is None else mask.sum(-1)
    columns = (changed, uncertainty.nan_to_num(), masked, masked > 0)
    return torch.stack([*columns, zeros if flags is None else flags], -1)


@triton.jit
def _argmax(row: tl.tensor, vocab: int, BLOCK: tl.constexpr) -> tl.tensor:
    top, best = float("-inf"), 0
    for start in range(0, vocab, BLOCK):
        token = start + tl.arange(0, BLOCK)
        z = tl.load(row + token, token < vocab, float("-inf")).to(tl.float32)
        tile_top, tile_best = tl.max(z, 0, return_indices=True)
        best = tl.where(tile_top > top, start + tile_best, best)
        top = tl.maximum(top, tile_top)
    return best


@triton.jit(do_not_specialize=["mask_stride", "length"])
def _tally_kernel(
    logits: tl.tensor,
    plain: tl.tensor,
    uncertainty: tl.tensor,
    mask: tl.tensor,
    flags: tl.tensor,
    out: tl.tensor,
    logits_stride: int,
    plain_stride: int,
    mask_stride: int,
    vocab: int,
    length: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ours = _argmax(logits + row * logits_stride, vocab, BLOCK)
    theirs = _argmax(plain + row * plain_stride, vocab, BLOCK)
    weight = tl.load(uncertainty + row)
    masked, flag = 0, 0.0
    if mask is not None:
        for start in range(0, length, BLOCK):
            at = start + tl.arange(0, BLOCK)
            masked += tl.sum(tl.load(mask + row * mask_stride + at, at < length, 0).to(tl.int32), 0)
    if flags is not None:
        flag = tl.load(flags + row).to(tl.float32)
    out += row * 5
    tl.store(out, tl.where(ours != theirs, 1.0, 0.0))
    tl.store(out + 1, tl.where(weight == weight, weight, 0.0))
    tl.store(out + 2, masked * 1.0)
    tl.store(out + 3, tl.where(masked > 0, 1.0, 0.0))
    tl.store(out + 4, flag)


def tally_triton(
    logits: Tensor, plain: Tensor, uncertainty: Tensor, mask: Tensor | None, flags: Tensor | None
) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty((rows, 5), dtype=torch.float32)
    stride, length = (0, 0) if mask is None else (mask.stride(0), mask.shape[1])
    _tally_kernel[(rows,)](
        logits, plain, uncertainty.contiguous(), mask if length else None, flags, out,
        logits.stride(0), plain.stride(0), stride, vocab, length,
        min(_BLOCK, triton.next_power_of_2(vocab)), num_warps=16,
    )  # fmt: skip
    return out


tally = dispatch(tally_triton, tally_torch)
