"""Tiny Qwen and Granite against the reference, with vLLM's CUDA graphs on, compiled and not.

python -m benchmarks.correctness

float32 must match within 0.005 at every position but a near-tie. bfloat16 flips many discrete
choices, so there the median error over positions must be within `BF16_TOLERANCE`.
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ON_GPU, print_table
from tests.support import compare
from tests.support.checkpoints import build_checkpoint
from tests.support.reference import Reference
from tests.support.server import serve

BF16_TOLERANCE = 0.25
CASES = [{}, {"eaacd_shadow": "reencode"}, {"eaacd_shadow": "none"}, {"eaacd_groups": 5}]
SETUPS = [
    ("qwen-small", "float32", True),
    ("granite", "float32", False),
    ("qwen-small", "bfloat16", False),
    ("granite", "bfloat16", True),
]


def check(path: Path, reference: Reference, dtype: str, compiled: bool) -> dict[str, Any]:
    compilation = {"mode": 3} if compiled else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    flags = (
        *("--decoding", "eaacd", "--dtype", dtype, "-cc", json.dumps(compilation)),
        *("--max-model-len", 128, "--max-num-batched-tokens", 32, "--max-num-seqs", 4),
        *("--kv-cache-memory-bytes", 2**26, "--gpu-memory-utilization", 0.05),
        *([] if compiled else ["--no-async-scheduling"]),  # so a GPU is checked with it on and off
    )
    prompts = [compare.random_prompt(seed, 14 + 11 * seed) for seed in range(3)]
    errors, unexcused = [], 0
    with serve(path, *flags, env={"VLLM_GPU_SYNC_CHECK": "error"} if ON_GPU else None) as server:
        if ON_GPU and "Triton, 0 CUDA graphs" in server.log():
            raise SystemExit("No CUDA graph was captured.")
        for options in CASES:
            choices = server.complete(prompts, options, max_tokens=6, logprobs=5, prompt_logprobs=5)
            for prompt, choice in zip(prompts, choices, strict=True):
                served = compare.prompt_logprobs(choice) + compare.generated_logprobs(choice)
                steps = reference.steps(prompt + choice["token_ids"][:-1], options)
                for top, step in zip(served, steps, strict=True):
                    errors.append(error := compare.error(top, step))
                    unexcused += not error <= compare.TOLERANCE and step.margin >= compare.NEAR_TIE
    median = statistics.median(errors)
    return {
        "model": path.name,
        "dtype": dtype,
        "compiled": compiled,
        "median error": median,
        "largest error": max(errors),
        "passed": bool(median <= BF16_TOLERANCE if dtype == "bfloat16" else not unexcused),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4 if ON_GPU else 1) as pool:
        paths = {name: build_checkpoint(name, Path(folder, name)) for name, _, _ in SETUPS}
        jobs = [(paths[name], Reference(paths[name]), *rest) for name, *rest in SETUPS]
        rows = list(pool.map(lambda job: check(*job), jobs))
    print_table(rows)
    if not all(row["passed"] for row in rows):
        raise SystemExit("The served log-probabilities do not match the reference.")


if __name__ == "__main__":
    main()
