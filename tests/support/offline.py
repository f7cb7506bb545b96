"""vLLM's engine in this process, where a test can look inside it."""

import contextlib
import multiprocessing
import os
import sys
from typing import NamedTuple
from unittest import mock

import eaacd_vllm
from tests.support.compare import LOWEST
from tests.support.forking import python


@contextlib.contextmanager
def offline(model, decoding, **arguments):
    """Prompts over 32 tokens are prefilled in chunks."""
    from vllm import LLM, distributed
    from vllm.model_executor.models import registry

    sizes = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 4, "max_model_len": 128}
    sizes |= {"max_num_batched_tokens": 32}
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    here = mock.patch.object(registry, "_run_in_subprocess", lambda job: job())
    with mock.patch.dict(os.environ, env), here, contextlib.ExitStack() as ending:
        eaacd_vllm.register()
        multiprocessing.set_executable(python())  # for a second rank
        ending.callback(multiprocessing.set_executable, sys.executable)
        ending.callback(distributed.destroy_model_parallel)  # a dense model's suit no other
        llm = LLM(str(model), decoding=decoding, dtype="float32", **sizes | arguments)
        ending.callback(llm.llm_engine.engine_core.shutdown)  # else it would end a later engine's
        yield Engine(llm)


class Engine(NamedTuple):
    """Answers `complete` as a `Server` does."""

    llm: object

    def complete(self, prompt, xargs=None, cache_salt="none", **params):
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, ignore_eos=True, extra_args=xargs, **params)
        request = {"prompt_token_ids": prompt, "cache_salt": cache_salt}
        (output,) = self.llm.generate(request, params, use_tqdm=False)
        (choice,) = output.outputs
        generated = [
            {f"token_id:{token}": max(entry.logprob, LOWEST) for token, entry in top.items()}
            for top in choice.logprobs or ()
        ]
        scored = [
            top and {token: {"logprob": max(entry.logprob, LOWEST)} for token, entry in top.items()}
            for top in output.prompt_logprobs or ()
        ]
        logprobs = {"top_logprobs": generated}
        return [{"token_ids": [*choice.token_ids], "logprobs": logprobs, "prompt_logprobs": scored}]
