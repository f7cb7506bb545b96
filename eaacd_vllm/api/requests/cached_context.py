"""Lets a request that scores or reads back the end of its prompt take the rest from the cache."""

from typing import Any

from vllm.logprobs import create_prompt_logprobs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.logprobs import LogprobsProcessor

from eaacd_vllm.messages import Admitted


def limit_cache_hit(admitted: Admitted, params: SamplingParams, prompt_len: int) -> None:
    """The scheduler reads the prefix cache only up to `prompt_logprob_start`, of a request that
    asks for its prompt's scores."""
    score_from = admitted.options.score_from
    scores_every_row = params.prompt_logprob_token_ids is None and not params.prompt_logprob_start
    if admitted.read_back:
        params.prompt_logprobs, params.prompt_logprob_start = 0, admitted.read_back[0]
        params.skip_reading_prefix_cache = False
    elif params.prompt_logprobs is not None and score_from and scores_every_row:
        params.prompt_logprob_start = max(0, min(score_from, prompt_len - 1) - 1)
        params.skip_reading_prefix_cache = False
        admitted.reads_cached_context = True


def expect_cached_context(from_new_request: Any, tokenizer: Any, request: Any) -> Any:
    if not Admitted.reads_cache(request.sampling_params):
        return from_new_request(tokenizer, request)
    processor = from_new_request.__func__(_CachedContextLogprobs, tokenizer, request)
    processor.prompt_len = len(request.prompt_token_ids)
    processor.flat = request.sampling_params.flat_logprobs
    return processor


class _CachedContextLogprobs(LogprobsProcessor):
    """Leaves null only what the prefix cache supplied: the rows that the worker did not send."""

    prompt_len: int
    flat: bool

    def _update_prompt_logprobs(self, tensors: Any) -> None:
        self.prompt_logprobs = create_prompt_logprobs(self.flat)
        for _ in range(self.prompt_len - 1 - len(tensors.logprobs)):
            self.prompt_logprobs.append(None)
        super()._update_prompt_logprobs(tensors)
