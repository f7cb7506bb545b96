"""What vLLM's sampler will do with a request's logits, which the cut-off and the skip depend on."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.utils import torch_utils

from eaacd_vllm.engine.plan import PlannedRow
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.upstream.patching import patch


class StockSampler:
    def __init__(self, runner: Runner) -> None:
        self.runner, sampler = runner, runner.sampler
        # False if its draws do not come from `engine.noise`; the self-check settles the rest.
        self.noise_is_known = not (
            sampler.trace_replay_state is not None
            or sampler.use_fp64_gumbel
            or runner.vllm_config.speculative_config
        )
        # vLLM's own flag is also set by a temperature or a top-k, which change no logit's rank.
        processors = [*sampler.logits_processors, sampler.thinking_budget_state]
        self._active = np.zeros((len(processors), runner.max_num_reqs), bool)
        for processor, active in zip(processors, self._active, strict=True):
            _follow(processor, active)

    @property
    def seeds(self) -> Tensor:
        """By slot. vLLM gives an unseeded request a random one."""
        seeds = self.runner.sampler.sampling_states.seeds
        return getattr(seeds, "gpu", seeds)  # the GPU runner wraps it

    def processes(self, slots: int | np.ndarray) -> bool:
        """Whether a bias, a penalty or a custom processor acts on any of these requests."""
        return bool(self._active[:, slots].any())

    def reads_one_token(self, params: SamplingParams, slot: int) -> bool:
        """Whether the answer depends only on which token wins, by its logit and any noise."""
        runner = self.runner
        return (params.temperature == 0 or self.noise_is_known) and not (
            params.logprobs is not None
            or params.logprob_token_ids
            or params.structured_outputs
            or self.processes(slot)
            or runner.sampler.return_sampling_mask
            or runner.masked_token_ids is not None
            or runner.vllm_config.watermark_config
        )

    def draw_by_seed(self, slot: int) -> None:
        """Keeps FlashInfer's sampler, whose noise is its own, off any step with this request."""
        self.runner.sampler.sampling_states.seeds_set[slot] = True


def _follow(processor: Any, active: np.ndarray) -> None:
    def note_active_processor(add_request: Any, slot: int, params: SamplingParams) -> bool:
        active[slot] = answer = add_request(slot, params)
        return answer

    patch(note_active_processor, on=processor)


class Constraints:
    """One step's grammars, biases, penalties and custom processors, in vLLM's own order."""

    def __init__(self, sampler: StockSampler, input_batch: Any, grammar_output: Any) -> None:
        self.sampler, self.batch, self.grammars = sampler, input_batch, grammar_output

    def apply(self, plain: Tensor, rows: Sequence[PlannedRow]) -> Tensor | None:
        """The `plain` logits [R, V] of `rows` as vLLM would sample from them, if changed.

        No other request's processors are run, since they may keep state.
        """
        runner = self.sampler.runner
        sequences = list(dict.fromkeys(row.sequence for row in rows))
        processes = self.sampler.processes(self.batch.idx_mapping_np[sequences])
        if not processes and self.grammars is None and runner.masked_token_ids is None:
            return None

        logits = plain.to(torch.float32, copy=True)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -math.inf)
        if self.grammars is not None:
            logits.masked_fill_(self._forbidden(rows, logits), -math.inf)
        if processes:
            context = self._context(rows, sequences, plain.device)
            for processor in runner.sampler.logits_processors:
                logits = processor.apply(logits, context)
            runner.sampler.thinking_budget_state.apply(logits, context)
        return logits

    def _context(
        self, rows: Sequence[PlannedRow], sequences: list[int], device: torch.device
    ) -> Any:
        """Each runner has its own `LogitsContext` of these fields."""
        batch, to_device = self.batch, torch_utils.async_tensor_h2d
        places = to_device([row.logits_row for row in rows], device, torch.int64)
        tokens = batch.logits_indices[places]
        return SimpleNamespace(
            expanded_idx_mapping=batch.expanded_idx_mapping[places],
            idx_mapping=batch.idx_mapping[to_device(sequences, device, torch.int64)],
            idx_mapping_np=batch.idx_mapping_np[sequences],
            expanded_local_pos=batch.expanded_local_pos[places],
            input_ids=batch.input_ids[tokens],
            pos=batch.positions[tokens],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy()[sequences],
        )

    def _forbidden(self, rows: Sequence[PlannedRow], like: Tensor) -> Tensor:
        """[R, V]: the tokens that each row's grammar forbids.

        vLLM's own kernel is not used: its buffers allow one call a step, and a second would
        overwrite a mask that the previous step has yet to read.
        """
        stride = self.sampler.runner.structured_outputs_worker.mask_stride
        bitmask, names = self.grammars.grammar_bitmask, self.grammars.structured_output_request_ids
        first_mask = {name: index * stride for index, name in enumerate(names)}
        allowed = np.full((len(rows), bitmask.shape[1]), -1, np.int32)  # a set bit allows a token
        for words, row in zip(allowed, rows, strict=True):
            if (first := first_mask.get(self.batch.req_ids[row.sequence])) is not None:
                words[:] = bitmask[first + row.nth]
        packed = torch_utils.async_tensor_h2d(allowed, like.device)
        bits = packed[..., None] >> torch.arange(32, dtype=torch.int32, device=like.device) & 1
        return bits.flatten(1)[:, : like.shape[1]] == 0
