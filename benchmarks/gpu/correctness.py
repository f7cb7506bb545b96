"""Tiny Qwen and Granite against the reference, with vLLM's CUDA graphs on, compiled and not.

python -m benchmarks.gpu.correctness [one | short | long | two-ranks]

float32 must match within 0.005 at every position but a near-tie. bfloat16 flips many discrete
choices, so there the median error over positions must be within `BF16_TOLERANCE`.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ON_GPU, print_table
from tests.support import compare
from tests.support.checkpoints import build_checkpoint
from tests.support.reference import Reference
from tests.support.server import Server, serve

BF16_TOLERANCE = 0.25
OPTIONS = [{}, {"eaacd_shadow": "reencode"}, {"eaacd_shadow": "none"}, {"eaacd_groups": 5}]
LONG_CONTEXT, LONG_PROMPT = 40_960, 2_500  # the reference's memory grows with the prompt's square


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    compiled: bool
    context: int = 128
    ranks: int = 1


CASES = {
    "one": [Case("qwen-small", "float32", compiled=ON_GPU)],
    "short": [
        Case("qwen-small", "float32", True),
        Case("granite", "float32", False),
        Case("qwen-small", "bfloat16", False),
        Case("granite", "bfloat16", True),
    ],
    "long": [Case("qwen-small", "float32", False, LONG_CONTEXT)],
    "two-ranks": [Case("qwen-small", "float32", False, LONG_CONTEXT, ranks=2)],
}


def flags(case: Case) -> list[Any]:
    uncompiled = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return [
        *("--decoding", "eaacd", "--dtype", case.dtype, "--tensor-parallel-size", case.ranks),
        *("-cc", json.dumps({"mode": 3} if case.compiled else uncompiled)),
        *("--max-model-len", case.context, "--max-num-seqs", 4),
        *("--max-num-batched-tokens", 512 if case.context == LONG_CONTEXT else 32),
        *("--kv-cache-memory-bytes", 2**26, "--gpu-memory-utilization", 0.05),
        *([] if case.compiled else ["--no-async-scheduling"]),  # so both ways are checked
    ]


def answers(server: Server, reference: Reference, case: Case) -> Iterator[tuple[Any, Any]]:
    """The served log-probabilities at each position, and the reference's step."""
    prompts = [compare.random_prompt(seed, 14 + 11 * seed) for seed in range(3)]
    for options in OPTIONS:
        choices = server.complete(prompts, options, max_tokens=6, logprobs=5, prompt_logprobs=5)
        for prompt, choice in zip(prompts, choices, strict=True):
            served = compare.prompt_logprobs(choice) + compare.generated_logprobs(choice)
            steps = reference.steps(prompt + choice["token_ids"][:-1], options)
            yield from zip(served, steps, strict=True)
    if case.context == LONG_CONTEXT:
        prompts = [compare.random_prompt(3, LONG_PROMPT), prompts[0]]
        choices = server.complete(prompts, max_tokens=6, logprobs=5)
        for prompt, choice in zip(prompts, choices, strict=True):
            steps = reference.steps(prompt + choice["token_ids"][:-1], {}, first=len(prompt) - 1)
            yield from zip(compare.generated_logprobs(choice), steps, strict=True)


def check(path: Path, reference: Reference, case: Case) -> dict[str, Any]:
    env = {"VLLM_GPU_SYNC_CHECK": "error"} if ON_GPU else None
    errors, unexcused = [], 0
    with serve(path, *flags(case), env=env) as server:
        if ON_GPU and "Triton, 0 CUDA graphs" in server.log():
            raise SystemExit("No CUDA graph was captured.")
        for top, step in answers(server, reference, case):
            errors.append(error := compare.error(top, step))
            unexcused += not error <= compare.TOLERANCE and step.margin >= compare.NEAR_TIE
    median = statistics.median(errors)
    return asdict(case) | {
        "median error": median,
        "largest error": max(errors),
        "passed": bool(median <= BF16_TOLERANCE if case.dtype == "bfloat16" else not unexcused),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", choices=CASES, default="short")
    cases = CASES[parser.parse_args().cases]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4 if ON_GPU else 1) as pool:
        paths = {
            name: build_checkpoint(name, Path(folder, name), max_position_embeddings=LONG_CONTEXT)
            for name in {case.model for case in cases}
        }
        jobs = [(paths[case.model], Reference(paths[case.model]), case) for case in cases]
        rows = list(pool.map(lambda job: check(*job), jobs))
    print_table(rows)
    if not all(row["passed"] for row in rows):
        raise SystemExit("The served log-probabilities do not match the reference.")


if __name__ == "__main__":
    main()
