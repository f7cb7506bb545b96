"""Mixed requests, aborts and bad requests against a tiny model whose KV cache forces preemption.

python -m benchmarks.speed.soak --output results/soak.json

It fails on any 5xx, on growing memory, or on an answer that differs from the same request run
alone without a near-tie to show for it.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import memory_mib, print_table, save
from tests.support.checkpoints import build_checkpoint
from tests.support.compare import EAACD_CASES, NEAR_TIE, random_prompt
from tests.support.reference import Reference
from tests.support.server import Server, serve

CONCURRENCY = 32
DISTINCT = 100  # requests, each of which is also run alone
MOST_GROWTH = 0.01  # of memory, after the first quarter
OPTIONS = [*EAACD_CASES, *({"decoding": name} for name in ("dola", "end", "scmoe", "cd"))]
BAD = [{"eaacd_beta": -1}, {"decoding": "other"}, {"eaacd_grops": 2}, {"max_groups": 3}]


def distinct_request(seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    shared = random_prompt(draw.randrange(3), draw.choice([0, 20]))
    return {
        "prompt": shared + random_prompt(seed + 3, draw.randint(1, 20)),
        "vllm_xargs": OPTIONS[seed % len(OPTIONS)],
        "max_tokens": draw.randint(4, 24),
        "prompt_logprobs": draw.choice([None, None, 1]),
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def send(server: Server, number: int) -> tuple[str, int, list[int] | None]:
    """What kind of request it was, its HTTP status, and its tokens if it finished."""
    draw = random.Random(-number - 1)
    body = distinct_request(number % DISTINCT)
    kind = draw.choices(["plain route", "explain", "abort", "bad"], [70, 10, 10, 10])[0]
    if kind == "abort":
        body |= {"stream": True, "max_tokens": 60, "prompt_logprobs": None}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_lines())
            return kind, response.status_code, None
    if kind == "bad":
        body |= {"vllm_xargs": draw.choice(BAD), "stream": draw.random() < 0.5}
    response = server.post(
        "/v1/decoding/explain" if kind == "explain" else "/v1/completions", **body
    )
    tokens = response.json()["choices"][0]["token_ids"] if response.is_success else None
    return kind, response.status_code, tokens


def is_near_tie(reference: Reference, body: Any, ours: list[int], alone: list[int]) -> bool:
    """At the first token where they part: in one of the method's choices, or in the argmax."""
    common = next(i for i, (a, b) in enumerate(zip(ours, alone, strict=True)) if a != b)
    tokens = body["prompt"] + ours[:common]
    (step,) = reference.steps(tokens, body["vllm_xargs"], first=len(tokens) - 1)
    return min(step.margin, np.diff(np.sort(step.logits)[-2:])[0]) < NEAR_TIE


def soak(server: Server, reference: Reference, requests: int) -> dict[str, Any]:
    outcomes, memory = [], []
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        for outcome in pool.map(lambda number: send(server, number), range(requests)):
            outcomes.append(outcome)
            if len(outcomes) % (requests // 20) == 0:
                memory.append(memory_mib(server))
    preemptions = server.metric("vllm:num_preemptions_total")

    bodies = [distinct_request(seed) for seed in range(DISTINCT)]
    replies = (
        server.post("/v1/completions", **body, cache_salt=f"alone{i}")
        for i, body in enumerate(bodies)
    )
    alone = [reply.json()["choices"][0]["token_ids"] for reply in replies]
    finished = [(n % DISTINCT, tokens) for n, (_, _, tokens) in enumerate(outcomes) if tokens]
    ties = [is_near_tie(reference, bodies[i], t, alone[i]) for i, t in finished if t != alone[i]]
    kinds = Counter(kind for kind, _, _ in outcomes)
    return {
        "requests": requests,
        "aborted": kinds["abort"],
        "bad": kinds["bad"],
        "preemptions": int(preemptions),
        "wrong status": sum(code != (400 if kind == "bad" else 200) for kind, code, _ in outcomes),
        "finished": len(finished),
        "near-ties": sum(ties),
        "wrong answers": len(ties) - sum(ties),
        "MiB after a quarter": memory[4],
        "MiB at most, later": max(memory[5:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, amateur = (build_checkpoint(n, Path(folder, n)) for n in ("qwen3", "dense"))
        flags = (
            *("--decoding", "eaacd,dola,end,scmoe,cd", "--dtype", "float32"),
            *("--decoding-config", json.dumps({"cd_amateur": str(amateur)})),
            *("--max-model-len", 128, "--num-gpu-blocks-override", 40),
            *("--max-num-batched-tokens", 128, "--max-num-seqs", CONCURRENCY),
        )
        with serve(model, *flags) as server:
            result = soak(server, Reference(model, amateur), max(args.requests, 20))
    save(args.output, **result)
    print_table([result])
    grew = result["MiB at most, later"] > (1 + MOST_GROWTH) * result["MiB after a quarter"]
    if grew or result["wrong status"] or result["wrong answers"] or not result["preemptions"]:
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
