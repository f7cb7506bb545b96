"""What a user would otherwise run: the tests' reference with a KV cache, one request at a time."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedConfig

from benchmarks.harness import ON_GPU
from tests.support.reference import DEFAULTS, Reference, Step, array

MOST_TOKENS = 16  # each takes as long as the last, and they are slow


def generate(reference: Reference, prompt: list[int]) -> Iterator[int]:
    """Greedy EAACD with the default options."""
    cache, new, position = DynamicCache(), prompt, len(prompt) - 1

    def shadow(token: int, position: int, masked: list[int]) -> torch.Tensor:
        visible = torch.ones(1, position + 2, dtype=torch.bool)
        visible[0, [*masked, position]] = False  # it sees its fresh key, not the cached one
        residual = reference.model.run([token], [position], visible, cache=cache).residual[0]
        cache.crop(-1)
        return residual

    while True:
        positions = list(range(position + 1 - len(new), position + 1))
        run = reference.model.run(new, positions, cache=cache)
        step = Step(array(run.logits[-1]))
        again = functools.partial(shadow, new[-1], position)
        reference.eaacd(step, run.residual[-1], array(run.attention[-1]), again, DEFAULTS)
        new, position = [int(step.logits.argmax())], position + 1
        yield new[0]


def measure(name: str, random: bool, lengths: list[int], new_tokens: int) -> Iterator[Any]:
    if PreTrainedConfig.get_config_dict(name)[0]["model_type"] == "llama_moe":
        print("No transformers row: it has no LLaMA-MoE class.")
        return
    settings = {
        "attn_implementation": "eager",
        "dtype": torch.bfloat16 if ON_GPU else torch.float32,
    }
    with torch.device("cuda" if ON_GPU else "cpu"):
        if random:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), **settings)
        else:
            model = AutoModelForCausalLM.from_pretrained(name, **settings)
    reference, count = Reference(model.eval()), min(new_tokens, MOST_TOKENS)

    for length in lengths:
        prompt = torch.randint(model.config.vocab_size, (length,)).tolist()
        times = [time.perf_counter()]
        for _ in itertools.islice(generate(reference, prompt), count):
            times.append(time.perf_counter())  # picking a token waited for the device
        yield {
            "variant": "transformers",
            "prompt_tokens": length,
            "concurrency": 1,
            "tpot_ms": 1000 * (times[-1] - times[1]) / (count - 1),
            "ttft_ms": 1000 * (times[1] - times[0]),
            "tokens_per_s": count / (times[-1] - times[0]),
        }
