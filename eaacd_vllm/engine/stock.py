"""What we use of vLLM's two model runners. None of it is public, so start-up vets all of it."""

from collections.abc import Callable
from typing import Any, Protocol, get_type_hints

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig

from eaacd_vllm.errors import UserError


class _Sampler(Protocol):
    logits_processors: list[Any]
    thinking_budget_state: Any
    needs_logits_processing: np.ndarray
    return_sampling_mask: bool


class _Scorer(Protocol):
    prompt_logprob_start: np.ndarray


class _Grammars(Protocol):
    apply_grammar_bitmask: Callable[..., None]


class _States(Protocol):
    all_token_ids: Any
    req_id_to_index: dict[str, int]


class _BlockTables(Protocol):
    input_block_tables: list[Tensor]
    get_dummy_block_tables: Callable[[int], Any]


class _Inputs(Protocol):
    input_ids: Tensor


class Runner(Protocol):
    vllm_config: VllmConfig
    device: torch.device
    dtype: torch.dtype
    max_model_len: int
    max_num_reqs: int
    max_num_tokens: int
    masked_token_ids: Tensor | None
    attn_groups: list[list[Any]]
    kv_cache_config: Any
    kv_connector: Any
    execute_model_state: Any
    block_tables: _BlockTables
    input_buffers: _Inputs
    prompt_logprobs_worker: _Scorer
    req_states: _States
    sampler: _Sampler
    structured_outputs_worker: _Grammars
    get_model: Callable[[], Any]
    _dummy_run: Callable[..., Any]


class Hooks(Protocol):
    """The methods that we override: vLLM must have them, or ours would never be called."""

    load_model: Callable[..., None]
    profile_run: Callable[..., None]
    add_requests: Callable[..., None]
    _remove_request: Callable[..., bool]
    sample: Callable[..., Any]


def vet(value: object, protocol: type = Runner, path: str = "runner") -> None:
    """Else the first request to reach a name that vLLM has dropped would stop the engine."""
    for name, kind in get_type_hints(protocol).items():
        if not hasattr(value, name):
            raise UserError(f"This vLLM has no {path}.{name}; install the one that we require.")
        if kind.__module__ == __name__:
            vet(getattr(value, name), kind, f"{path}.{name}")
