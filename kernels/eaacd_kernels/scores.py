"""What a row's logits say of the token that was sampled, in one pass over them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from eaacd_kernels.backend import dispatch

_BLOCK_V = 8192


def token_scores_torch(logits: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    """[R, 3] for the rows `places` [R] of `logits` [N, V]: the log-probability of `tokens` [R], λ,
    and whether another token is on top."""
    log_p = logits.index_select(0, places).float().log_softmax(-1)
    weight = log_p.exp().mul_(log_p).nansum(-1) / -math.log(logits.shape[-1])  # 0 · −∞ is 0
    own = log_p.gather(1, tokens[:, None].long())[:, 0]
    return torch.stack([own, weight, log_p.argmax(-1) != tokens], -1)


@triton.jit
def softmax_summary(row: tl.tensor, vocab: int, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The top logit, its token, log Σ exp(z − top), and the entropy."""
    top, best, mass, moment = -1e30, 0, 0.0, 0.0
    for start in range(0, vocab, BLOCK_V):
        token = start + tl.arange(0, BLOCK_V)
        z = tl.load(row + token, token < vocab, float("-inf")).to(tl.float32)
        tile_top, tile_best = tl.max(z, 0, return_indices=True)
        best = tl.where(tile_top > top, start + tile_best, best)
        shift = top - tl.maximum(top, tile_top)
        top = tl.maximum(top, tile_top)
        centred = tl.where(z == float("-inf"), -1e30, z - top)
        p = tl.exp(centred)
        moment = tl.exp(shift) * (moment + mass * shift) + tl.sum(p * centred, 0)
        mass = tl.exp(shift) * mass + tl.sum(p, 0)
    return top, best, tl.log(mass), tl.log(mass) - moment / mass


@triton.jit(do_not_specialize=["row_stride"])
def _token_scores_kernel(
    logits: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    vocab: int,
    log_vocab: float,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += tl.load(places + row).to(tl.int64) * row_stride
    top, best, log_mass, entropy = softmax_summary(logits, vocab, BLOCK_V)
    token = tl.load(tokens + row)
    tl.store(out + 3 * row, tl.load(logits + token).to(tl.float32) - top - log_mass)
    tl.store(out + 3 * row + 1, entropy / log_vocab)
    tl.store(out + 3 * row + 2, tl.where(best != token, 1.0, 0.0))


def token_scores_triton(logits: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    vocab = logits.shape[1]
    out = logits.new_empty((len(places), 3), dtype=torch.float32)
    _token_scores_kernel[(len(places),)](
        logits, places, tokens, out, logits.stride(0), vocab, math.log(vocab),
        min(_BLOCK_V, triton.next_power_of_2(vocab)), num_warps=16,
    )  # fmt: skip
    return out


token_scores = dispatch(token_scores_triton, token_scores_torch)
