"""The Gumbel noise that vLLM's sampler is about to add, which lets a sampled row skip exactly.

It depends only on a request's seed, the position and the token. The self-check confirms that the
sampler really draws with it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.v1.worker.gpu.sample.gumbel import _log1p_neg_stable, murmur3_uniform32

_BLOCK_V = 4096


@triton.jit
def _noise_kernel(
    seeds: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    vocab: int,
    BLOCK_V: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    seed = tl.load(seeds + tl.load(slots + row))
    position = tl.load(positions + tl.load(tokens + row))
    noise = -tl.log(-_log1p_neg_stable(murmur3_uniform32(seed, position, token)))
    tl.store(out + row * vocab + token, noise, token < vocab)


def gumbel_noise(
    seeds: Tensor, positions: Tensor, slots: Tensor, tokens: Tensor, vocab: int
) -> Tensor:
    """[R, V] for the rows with `seeds[slots]` and `positions[tokens]`."""
    out = slots.new_empty((len(slots), vocab), dtype=torch.float32)
    block = min(_BLOCK_V, triton.next_power_of_2(vocab))
    grid = len(slots), triton.cdiv(vocab, block)
    _noise_kernel[grid](seeds, positions, slots, tokens, out, vocab, block)
    return out
