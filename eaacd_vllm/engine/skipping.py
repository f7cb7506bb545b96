"""Finds the rows whose method need not run. docs/reference/methods.md has the bounds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_kernels import Sampling, SkipBound, skippable
from eaacd_vllm.engine.graphs import upload
from eaacd_vllm.engine.kernels import KERNELS
from eaacd_vllm.engine.method_inputs import Batch
from eaacd_vllm.engine.plan import PlannedRow


def noise_of(batch: Batch, slots: Tensor, tokens: Tensor) -> Tensor:
    """[R, V]: what vLLM's sampler will add to the logits of these tokens of the batch."""
    return KERNELS.gumbel_noise(batch.seeds, batch.positions, slots, tokens, batch.model.head.vocab)


def skipped_rows(
    batch: Batch,
    rows: Sequence[PlannedRow],
    stock: Callable[[], Tensor],
    bound: SkipBound,
    max_rows: int,
) -> dict[PlannedRow, float]:
    """With the λ of each. Every rank has the same stock logits and seeds, and so the same rows."""
    asking = [row for row in rows if row.request.skip.certain or row.request.skip.below]
    greedy = [row for row in asking if not row.request.skips_by_noise]
    sampled = [row for row in asking if row.request.skips_by_noise]
    # Noise is as large as logits, so it is made for no more rows at once than a method's call has.
    parts = [greedy, *(sampled[at : at + max_rows] for at in range(0, len(sampled), max_rows))]
    answers = [_ask(batch, part, stock(), bound) for part in parts if part]
    if not answers:
        return {}
    with gpu_sync_allowed():  # the step's one wait
        weights = (torch.cat(answers) if len(answers) > 1 else answers[0]).tolist()
    pairs = zip(greedy + sampled, weights, strict=True)
    return {row: weight for row, weight in pairs if weight >= 0}


def _ask(batch: Batch, rows: Sequence[PlannedRow], logits: Tensor, bound: SkipBound) -> Tensor:
    columns = [(r.logits_row, r.request.slot, r.token, *r.request.skip_settings) for r in rows]
    table = upload(columns, logits.device)
    places, slots, tokens = table[:3]
    certain, below, fixed, temperature, unflattened = table[3:].view(torch.float32)
    sampling = None
    if rows[0].request.skips_by_noise:
        sampling = Sampling(noise_of(batch, slots, tokens), temperature, unflattened)
    return skippable(logits, places, certain, below, fixed, bound, sampling)
