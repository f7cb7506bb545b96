"""What vLLM's sampler will do with a request's logits, which the cut-off and the skip depend on."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.utils import torch_utils

from eaacd_vllm.engine.stock import Runner


def reads_top_only(runner: Runner, params: SamplingParams, slot: int) -> bool:
    """Whether this request's answer depends only on the argmax of the logits that we give."""
    return params.sampling_type == SamplingType.GREEDY and not (
        params.logprobs is not None
        or params.logprob_token_ids
        or params.structured_outputs
        or runner.sampler.needs_logits_processing[slot]  # a bias, a penalty or a processor
        or runner.sampler.return_sampling_mask
        or runner.masked_token_ids is not None
        or runner.vllm_config.watermark_config
    )


class Constraints:
    """One step's grammars, biases, penalties and custom processors, in vLLM's own order."""

    def __init__(self, runner: Runner, input_batch: Any, grammar_output: Any) -> None:
        self.runner, self.batch, self.grammars = runner, input_batch, grammar_output

    def apply(self, plain: Tensor, sequences: Sequence[int]) -> Tensor | None:
        """`plain` [R, V] of these requests of the batch as vLLM would sample from it, if changed.

        No other request's processors are run, since they may keep state.
        """
        runner, batch, sampler = self.runner, self.batch, self.runner.sampler
        slots = batch.idx_mapping_np[sequences]
        processes = sampler.needs_logits_processing[slots].any()
        if not processes and self.grammars is None and runner.masked_token_ids is None:
            return None

        logits = plain.to(torch.float32, copy=True)
        index = torch_utils.async_tensor_h2d(list(sequences), plain.device, torch.int64)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -math.inf)
        if self.grammars is not None:
            logits += self._grammar_masks[index]
        if processes:
            tokens = batch.logits_indices[index]
            context = SimpleNamespace(  # each runner has its own `LogitsContext` of these fields
                expanded_idx_mapping=batch.expanded_idx_mapping[index],
                idx_mapping=batch.idx_mapping[index],
                idx_mapping_np=slots,
                expanded_local_pos=batch.expanded_local_pos[index],
                input_ids=batch.input_ids[tokens],
                pos=batch.positions[tokens],
                seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy()[sequences],
            )
            for processor in sampler.logits_processors:
                logits = processor.apply(logits, context)
            sampler.thinking_budget_state.apply(logits, context)
        return logits

    @cached_property
    def _grammar_masks(self) -> Tensor:
        """[requests, V]: 0, or −∞ for a token that the request's grammar forbids."""
        runner, grammars = self.runner, self.grammars
        shape = self.batch.num_reqs, runner.vllm_config.model_config.get_vocab_size()
        masks = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
        runner.structured_outputs_worker.apply_grammar_bitmask(
            masks, self.batch, grammars.structured_output_request_ids, grammars.grammar_bitmask
        )
        return masks
