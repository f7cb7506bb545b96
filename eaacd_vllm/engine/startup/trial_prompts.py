"""Requests that the worker schedules for itself at start-up.

The scheduler never hears of them, so they leave nothing in the prefix cache or in vLLM's metrics.
"""

import random
from collections.abc import Iterator
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import MambaSpec

from eaacd_vllm.engine.adapters import Adapters
from eaacd_vllm.engine.stock import Runner

_TAIL = 3  # tokens of each prompt in the last step of the prefill
_COMMON_TOKENS = 4096  # tokenizers number frequent tokens first, and untrained ones last


def steps(worker: Any, runner: Runner, seed: int, adapters: Adapters) -> Iterator[Any]:
    """Runs prompts of several blocks, and yields vLLM's state after each forward pass.

    The prefill's chunks come first, then a last one that all prompts share, then a decode step,
    and one with drafts if the server speculates. With LoRA, the first prompt has a random adapter.
    """
    if requests := _requests(runner, seed):  # else the context is of only a few tokens
        with adapters.random_adapter() as adapter:
            next(iter(requests.values())).lora_request = adapter
            yield from _steps(worker, runner, requests)


def _steps(worker: Any, runner: Runner, requests: dict[str, NewRequestData]) -> Iterator[Any]:
    done = dict.fromkeys(requests, 0)
    lengths = (request.prompt_len for request in requests.values())
    tail = min(_TAIL, runner.max_num_tokens // len(requests), *lengths)
    schedule = [
        {name: min(runner.max_num_tokens, head - start)}
        for name, request in requests.items()
        for head in [request.prompt_len - tail]
        for start in range(0, head, runner.max_num_tokens)
    ]
    schedule += [dict.fromkeys(requests, tail), dict.fromkeys(requests, 1)]
    if drafts := runner.decode_query_len - 1:
        drafting = list(requests)[: runner.max_num_tokens // (1 + drafts)]
        schedule += [dict.fromkeys(drafting, 1 + drafts)] if drafting else []

    runner.kv_connector.set_disabled(True)
    for tokens in schedule:
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens, step.total_num_scheduled_tokens = tokens, sum(tokens.values())
        step.num_spec_tokens_to_schedule = drafts
        for name, count in tokens.items():
            if done[name]:
                step.scheduled_cached_reqs.req_ids.append(name)
                step.scheduled_cached_reqs.num_computed_tokens.append(done[name])
                step.scheduled_cached_reqs.num_output_tokens.append(
                    max(0, done[name] + 1 - requests[name].prompt_len)
                )
                step.scheduled_cached_reqs.new_block_ids.append(None)
            else:
                step.scheduled_new_reqs.append(requests[name])
            if done[name] > requests[name].prompt_len:
                step.scheduled_spec_decode_tokens[name] = [0] * drafts
            done[name] += count
        worker.execute_model(step)
        yield runner.execute_model_state
        worker.sample_tokens(None)

    step = SchedulerOutput.make_empty()
    step.finished_req_ids = set(requests)
    worker.execute_model(step)
    runner.kv_connector.set_disabled(False)


def _is_recurrent(group: Any) -> bool:
    return any(isinstance(spec, MambaSpec) for spec in group.kv_cache_specs.values())


def _requests(runner: Runner, seed: int = 0) -> dict[str, NewRequestData]:
    """The same on every rank. Blocks are dealt in falling order, so that a table matters."""
    groups = runner.kv_cache_config.kv_cache_groups
    pages = [group.block_size for group in groups]
    # A recurrent state's one page may span the whole context.
    paged = [group.block_size for group in groups if not _is_recurrent(group)]
    free = list(range(1, min(runner.kv_cache_config.num_blocks, 1024)))
    vocab = min(_COMMON_TOKENS, runner.vllm_config.model_config.get_vocab_size())
    wanted = [2 * max(paged, default=_TAIL) + 2 * _TAIL, 4 * _TAIL]
    spare = 1 + 3 * (runner.decode_query_len - 1)  # for new tokens, and what a drafter looks ahead
    requests, noise = {}, random.Random(seed)
    for index, length in enumerate(wanted[: min(runner.max_num_reqs, runner.max_num_tokens)]):
        room = len(free) // len(pages) * min(pages)
        if (length := min(length, runner.max_model_len - 1 - spare, room - spare)) < 1:
            continue
        name, prompt = f"_eaacd_trial_{index}", noise.choices(range(vocab), k=length)
        requests[name] = NewRequestData(
            req_id=name,
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            sampling_params=SamplingParams(seed=noise.randrange(2**31)),
            pooling_params=None,
            block_ids=tuple(
                [free.pop() for _ in range(cdiv(length + spare, page))] for page in pages
            ),
            num_computed_tokens=0,
            lora_request=None,
        )
    return requests
