"""What we read of vLLM's two model runners. None of it is public, so start-up vets all of it.

What we override or wrap is in `upstream/patches.py`.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Protocol, get_type_hints

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext

from eaacd_vllm.upstream.patching import changed


class _SamplingStates(Protocol):
    seeds: Any
    seeds_set: np.ndarray


class Sampler(Protocol):
    logits_processors: list[Any]
    thinking_budget_state: Any
    trace_replay_state: Any
    sampling_states: _SamplingStates
    return_sampling_mask: bool
    use_fp64_gumbel: bool
    __call__: Callable[..., Any]


class _Scorer(Protocol):
    prompt_logprob_start: np.ndarray
    uses_prompt_logprobs: np.ndarray


class _Grammars(Protocol):
    mask_stride: int


class _States(Protocol):
    all_token_ids: Any
    req_id_to_index: dict[str, int]


class _BlockTables(Protocol):
    input_block_tables: list[Tensor]
    get_dummy_block_tables: Callable[[int], Any]


class _Inputs(Protocol):
    input_ids: Tensor
    positions: Tensor


class _Loras(Protocol):
    lora_ids: np.ndarray


class Runner(Protocol):
    vllm_config: VllmConfig
    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    max_num_reqs: int
    max_num_tokens: int
    decode_query_len: int
    uses_inputs_embeds: bool
    model_state: Any
    lora_state: _Loras
    maybe_setup_dummy_loras: Callable[..., Any]
    model_memory_usage: int
    masked_token_ids: Tensor | None
    attn_groups: list[list[Any]]
    kv_cache_config: Any
    kv_connector: Any
    execute_model_state: Any
    block_tables: _BlockTables
    input_buffers: _Inputs
    prompt_logprobs_worker: _Scorer
    req_states: _States
    sampler: Sampler
    structured_outputs_worker: _Grammars
    get_model: Callable[[], Any]
    _dummy_run: Callable[..., Any]


class GpuRunner(Protocol):
    """What the runner has besides, on a GPU."""

    extensible_kv_cache: Any
    needs_cudagraph_capture: Callable[[], bool]


class InputBatch(Protocol):
    req_ids: list[str]
    num_tokens: int
    input_ids: Tensor
    positions: Tensor
    logits_indices: Tensor
    idx_mapping: Tensor
    expanded_idx_mapping: Tensor
    expanded_local_pos: Tensor
    seq_lens_cpu_upper_bound: Tensor
    idx_mapping_np: np.ndarray
    cu_num_logits_np: np.ndarray
    query_start_loc_np: np.ndarray
    num_computed_tokens_np: np.ndarray
    num_scheduled_tokens: np.ndarray
    prefill_len_np: np.ndarray


class Step(Protocol):
    """The runner's state between its forward pass and its sampling."""

    input_batch: InputBatch
    hidden_states: Tensor


_FIELDS_READ = {
    GrammarOutput: {"structured_output_request_ids", "grammar_bitmask"},
    NewRequestData: {"req_id", "sampling_params", "prefill_token_ids"},
}
# `sampling.Constraints` builds one of these itself, so a new field matters too.
_CONTEXT_FIELDS = {
    *("expanded_idx_mapping", "idx_mapping", "idx_mapping_np", "expanded_local_pos"),
    *("input_ids", "pos", "seq_lens_upper_bound_np"),
}


def vet(value: object, protocol: type, path: str) -> None:
    """Else the first request to reach a name that vLLM has dropped would stop the engine."""
    for name, kind in get_type_hints(protocol).items():
        if not hasattr(value, name):
            raise changed(f"it has no {path}.{name}")
        if kind.__module__ == __name__:
            vet(getattr(value, name), kind, f"{path}.{name}")


def vet_messages() -> None:
    """The same for the classes that only some requests bring."""
    for kind, read in _FIELDS_READ.items():
        for name in read - {field.name for field in fields(kind)}:
            raise changed(f"it has no {kind.__name__}.{name}")
    for name in _CONTEXT_FIELDS ^ {field.name for field in fields(LogitsContext)}:
        raise changed(f"LogitsContext.{name} has come or gone")
