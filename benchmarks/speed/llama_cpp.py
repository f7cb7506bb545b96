"""Our CPU platform against llama.cpp, on the same weights and cores, in alternating rounds.

python -m benchmarks.speed.llama_cpp --llama-bench BIN/llama-bench --gguf granite-bf16.gguf \
    --output results/llama_cpp.json

Build llama.cpp for this CPU, since a packaged build may lack AVX2. Convert the model with its
`convert_hf_to_gguf.py --outtype bf16`. `llama-bench` decodes one sequence only, so batches need
`llama-batched-bench` in the same folder.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from benchmarks.harness import locate, memory_mib, print_table, save, verdict
from benchmarks.speed import chat
from benchmarks.speed.paired import PLAIN, Variant, ask
from tests.support.server import Server, serve

THREADS = len(os.sched_getaffinity(0))
PROMPT, ONE = "prompt of 512", "1 request"
LOADS = {ONE: (1, 48), "8 requests": (8, 16), "32 requests": (32, 8), PROMPT: (1, 2)}  # × tokens
AT_MOST = {("plain", "llama.cpp", ONE): 2, ("eaacd", "llama.cpp", ONE): 3}
AT_MOST |= {(name, f"earlier {name}", load): 1 for name in ("plain", "eaacd") for load in LOADS}
MOST_GIB = 6.5

Timer = Callable[[str, int], float]  # ms for a step or for the prompt, by the load and the round


def time_ours(server: Server, xargs: dict[str, Any], load: str, round_: int) -> float:
    (requests, tokens), chats = LOADS[load], chat.prompts(server)
    prompts = (chats * 2)[round_ % len(chats) :][:requests]
    if load == PROMPT:
        prompts = [sum((chats * 2)[round_ % len(chats) :], [])[:512]]
    timed = ask(server, Variant(xargs), prompts, tokens, seed=1)
    return timed["first_token_ms"] if load == PROMPT else timed["ms"] / timed["steps"]


def time_llama(bench: Path, gguf: Path, context: int, load: str, _round: int) -> float:
    """Its generation starts after `context` tokens, as ours does after a chat prompt."""

    def run(program: Path, *flags: Any) -> dict[str, Any]:
        command = map(str, (program, "-m", gguf, "-t", THREADS, *flags))
        output = subprocess.run([*command], capture_output=True, text=True, check=True).stdout
        return json.loads(next(line for line in output.splitlines() if line.startswith("{")))

    requests, tokens = LOADS[load]
    if requests > 1:
        sizes = "-npp", context, "-ntg", tokens, "-npl", requests, "-c", 256 * requests
        batched = bench.with_name("llama-batched-bench")
        return 1000 * run(batched, *sizes, "--output-format", "jsonl")["t_tg"] / tokens
    if load == PROMPT:
        return run(bench, "-p", 512, "-n", 0, "-r", 1, "-o", "jsonl")["avg_ns"] / 1e6
    sizes = "-p", 0, "-n", tokens, "-d", context
    return run(bench, *sizes, "-r", 1, "-o", "jsonl")["avg_ns"] / 1e6 / tokens


def weights_of_a_token(model: str) -> int:
    """All but the experts that it is not routed to, and an embedding that it only looks up."""
    config = AutoConfig.from_pretrained(model)
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 1)
    total = 0.0
    for name, tensor in get_safetensors_params_metadata(model).items():
        is_routed = len(tensor["shape"]) == 3 or ".experts." in name
        if "embed_tokens" not in name or config.tie_word_embeddings:
            share = config.num_experts_per_tok / experts if is_routed else 1
            total += math.prod(tensor["shape"]) * share
    return int(total)


def time_reading(words: torch.Tensor, _load: str, _round: int) -> float:
    start = time.perf_counter()
    words.sum()
    return 1000 * (time.perf_counter() - start)


def compare(times: dict[str, dict[str, list[float]]]) -> Iterator[dict[str, Any]]:
    pairs = [(name, "llama.cpp") for name in ("reading the weights", "plain", "eaacd")]
    pairs += [("eaacd", "plain"), ("earlier eaacd", "earlier plain")]
    pairs += [(name, f"earlier {name}") for name in ("plain", "eaacd")]
    for load, each in times.items():
        for name, baseline in (pair for pair in pairs if set(pair) <= set(each)):
            ours, base = np.array(each[name]), np.array(each[baseline])
            ratio, limit = ours.sum() / base.sum(), AT_MOST.get((name, baseline, load))
            error = (ours - ratio * base).std(ddof=1) / base.mean() / len(base) ** 0.5
            yield {
                "load": load,
                "variant": name,
                "against": baseline,
                "ms": ours.mean(),
                "its baseline": base.mean(),
                "ratio": ratio,
                "standard error": error,
                "at most": limit,
                "verdict": limit and verdict(ratio, limit),
            }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--model", default=chat.GRANITE)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--earlier", help="the `vllm` of another install, to time in the same run")
    parser.add_argument("--rounds", type=int, default=12, help="batches and prompts get a quarter")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    if args.rounds < 8:
        parser.error("--rounds must be 8 or more")
    for path in (args.llama_bench, args.llama_bench.with_name("llama-batched-bench"), args.gguf):
        if not path.is_file():
            parser.error(f"there is no file {path}")

    model, flags = locate(args.model), ("--decoding", "eaacd", "--dtype", args.dtype)
    installs = {"": None} | ({"earlier ": args.earlier} if args.earlier else {})
    times: dict[str, dict[str, list[float]]] = {load: {} for load in LOADS}
    with contextlib.ExitStack() as stack:
        servers = {
            k: stack.enter_context(serve(model, *flags, vllm=v)) for k, v in installs.items()
        }
        timers: dict[str, Timer] = {}
        for prefix, server in servers.items():
            for name, xargs in (("plain", PLAIN), ("eaacd", {})):
                timers[prefix + name] = functools.partial(time_ours, server, xargs)
                ask(server, Variant(xargs), chat.prompts(server)[-2:], 4, seed=1)  # warms up
        context = round(np.mean([*map(len, chat.prompts(servers[""]))]))
        timers["llama.cpp"] = functools.partial(time_llama, args.llama_bench, args.gguf, context)
        words = torch.ones(weights_of_a_token(model) // 4, dtype=torch.int64)  # 16 bits a weight
        reading = {"reading the weights": functools.partial(time_reading, words)}
        for round_ in range(args.rounds):
            for load in LOADS if round_ % 4 == 0 else [ONE]:
                taking_part = [*(timers | reading if load == ONE else timers).items()]
                for name, timer in random.Random(round_).sample(taking_part, len(taking_part)):
                    times[load].setdefault(name, []).append(ms := timer(load, round_))
                    print(f"{round_} {load}, {name}: {ms:.1f} ms", flush=True)
        memory = {f"{key}server": memory_mib(server) / 1024 for key, server in servers.items()}

    rows = [*compare(times)]
    settings = {"model": args.model, "dtype": args.dtype, "weights of a token": 4 * len(words)}
    save(args.output, **settings, rounds=times, rows=rows, memory_gib=memory)
    print_table(rows)
    print_table([memory | {"at most": MOST_GIB, "verdict": verdict(memory["server"], MOST_GIB)}])


if __name__ == "__main__":
    main()
