"""Stock vLLM and ours under `vllm bench serve`, with the same flags, in one run.

python -m benchmarks.speed.load tests/data/shapes/qwen1.5-moe --random-weights --output results/qwen
"""

import argparse
import contextlib
import io
import itertools
import json
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ON_GPU, locate, memory_mib, random_weights_environment, save
from benchmarks.speed import load_report, sizing, transformers_reference
from tests.support.server import Server, serve
from tests.support.shapes import with_number_tokenizer

NO_SKIP = {"eaacd_skip": "off"}
# Each is a request's options. The baselines get a server of their own, since they cost memory.
EAACD = {
    "plain": {"decoding": "plain"},
    "query": {},
    "no-skip": NO_SKIP,
    "none": NO_SKIP | {"eaacd_shadow": "none"},
    "never-skip": NO_SKIP | {"eaacd_entropies": "always"},  # not even the entropies
    "reencode": NO_SKIP | {"eaacd_shadow": "reencode"},
}
BASELINES = {name: {"decoding": name} for name in ("dola", "end", "scmoe", "cd")}
SHARES = {"masked_share": "masked_rows", "entropy_share": "entropy_tokens"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, variants = parser.add_argument, [*EAACD, *BASELINES, "transformers"]
    add("model", help="a checkpoint, or with --random-weights a folder with a config.json")
    add("--output", type=Path, required=True, help="a folder for load.json and load.png")
    add("--random-weights", action="store_true")
    add("--spread", type=float, default=10, help="lower it for more rows that need entropies")
    add("--certain", type=float, default=load_report.CERTAIN, help="the share of rows that skip")
    add("--variants", nargs="+", choices=variants, default=variants)
    add("--amateur", help="the model for cd, which is skipped without one")
    add("--drafter", metavar="JSON", help="also time stock and ours with this --speculative-config")
    add("--concurrency", nargs="+", type=int, default=[1, 8, 32, 128])
    add("--prompt-tokens", nargs="+", type=int, default=[256, 4096])
    add("--new-tokens", type=int, default=128)
    add("--min-requests", type=int, default=3, help="for each figure; at least the concurrency")
    add("--kv-cache-gib", type=float, help="default: 30%% of the card, up to 32; 1 on a CPU")
    add("--flags", type=shlex.split, default=[], help="more flags for every `vllm serve`")
    args = parser.parse_args()
    if not 0 <= args.certain <= 1:
        parser.error("--certain must be from 0 to 1")
    if "query" in args.variants and "no-skip" not in args.variants:
        args.variants.append("no-skip")  # the skip's gain depends on the text, so show both
    return args


def servers(args: argparse.Namespace) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Each server's own flags, and the variants to send it."""
    yield [], {"stock": {}}
    if ours := {name: EAACD[name] for name in args.variants if name in EAACD}:
        longest = max(args.prompt_tokens) + args.new_tokens
        config = {"max_reencode_len": longest, "max_reencode_tokens": longest**2}
        flags = ["--decoding-config", json.dumps(config)] if "reencode" in ours else []
        yield ["--decoding", "eaacd", *flags], ours
    if args.drafter:
        drafts = ["--speculative-config", args.drafter]
        yield drafts, {"stock, drafts": {}}
        yield ["--decoding", "eaacd", *drafts], {"query, drafts": EAACD["query"]}
    names = [n for n in args.variants if n in BASELINES and (n != "cd" or args.amateur)]
    if names:
        config = {"cd_amateur": args.amateur} if "cd" in names else {}
        flags = ["--decoding", ",".join(names), "--decoding-config", json.dumps(config)]
        yield flags, {name: BASELINES[name] for name in names}


def bench(server: Server, xargs: Any, prompt: int, new: int, users: int, count: int) -> Any:
    """`vllm bench serve`, in this process to save its start-up time."""
    from vllm.benchmarks import serve as bench_serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    bench_serve.add_cli_args(parser)
    flags = {
        "--base-url": server.url,
        "--model": server.model,
        "--dataset-name": "random",
        "--random-input-len": prompt,
        "--random-output-len": new,
        "--max-concurrency": users,
        "--num-prompts": count,
        "--temperature": 0,
        "--extra-body": json.dumps({"vllm_xargs": xargs}),
    }
    argv = [*map(str, itertools.chain(*flags.items())), "--ignore-eos", "--disable-tqdm"]
    with contextlib.redirect_stdout(io.StringIO()):
        result = bench_serve.main(parser.parse_args(argv))
    if result["completed"] != count:
        raise SystemExit(f"{result['completed']} of {count} requests finished:\n{server.errors()}")
    return result


def measure(server: Server, xargs: Any, prompt: int, users: int, args: Any) -> dict[str, Any]:
    def counters() -> list[float]:
        names = ("tokens", "skipped_tokens", *SHARES.values())
        drafts = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
        ours = [server.metric(f"eaacd_{name}_total", method="eaacd") for name in names]
        return [*map(server.metric, drafts), *ours]

    before = counters()
    result = bench(server, xargs, prompt, args.new_tokens, users, max(users, args.min_requests))
    increases = (new - old for old, new in zip(before, counters(), strict=True))
    drafted, accepted, tokens, skipped, *counts = increases
    others = tokens - skipped
    return {
        "tpot_ms": result["median_tpot_ms"],
        "p99_tpot_ms": result["p99_tpot_ms"],
        "ttft_ms": result["median_ttft_ms"],
        "p99_ttft_ms": result["p99_ttft_ms"],
        "tokens_per_s": result["output_throughput"],
        "memory_mib": memory_mib(server),
        "accepted_share": accepted / drafted if drafted else None,
        "skipped_share": skipped / tokens if tokens else None,
        **{name: n / others if others else None for name, n in zip(SHARES, counts, strict=True)},
    }


def run(args: argparse.Namespace, model: str) -> Iterator[dict[str, Any]]:
    common = [
        *("--max-model-len", max(args.prompt_tokens) + args.new_tokens),
        *("--max-num-seqs", max(args.concurrency)),
        *("--kv-cache-memory-bytes", int(args.kv_cache_gib * 2**30)),
        *("--no-enable-prefix-caching", *args.flags),  # every variant gets the same prompts
    ]
    if args.random_weights:
        common += ["--load-format", "random"]
        common += ["--worker-extension-cls", "benchmarks.speed.random_weights.Register"]
    env = random_weights_environment(args.spread, args.certain)

    for flags, variants in servers(args):
        with serve(model, *common, *flags, env=env, timeout=1800) as server:
            for name, xargs in variants.items():
                bench(server, xargs, min(args.prompt_tokens), 4, 1, 1)  # compiles what is left
                for prompt, users in itertools.product(args.prompt_tokens, args.concurrency):
                    point = {"variant": name, "prompt_tokens": prompt, "concurrency": users}
                    yield point | measure(server, xargs, prompt, users, args)
    if "transformers" in args.variants:
        yield from transformers_reference.measure(
            model, args.random_weights, args.prompt_tokens, args.new_tokens
        )


def fit_to_card(args: argparse.Namespace) -> None:
    """Every server gets the same KV cache, so that their memory can be compared."""
    free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
    args.layers = args.published_layers = 0
    args.kv_cache_gib = args.kv_cache_gib or (sizing.cache_gib(free) if ON_GPU else 1)
    if args.random_weights and ON_GPU:
        config = json.loads(Path(args.model, "config.json").read_text())
        args.layers = sizing.layers_that_fit(config, free)
        args.published_layers = config["num_hidden_layers"]
        print(f"{args.layers} of {args.published_layers} layers fit this card.", flush=True)


def main() -> None:
    args, rows = parse_arguments(), []
    fit_to_card(args)
    settings = {key: str(value) for key, value in vars(args).items()}
    with tempfile.TemporaryDirectory() as folder:
        model = locate(args.model)
        if args.random_weights:
            model = with_number_tokenizer(Path(model), Path(folder), args.layers)
        for row in run(args, model):
            rows.append(row)
            save(args.output / "load.json", settings=settings, rows=rows)
            print(load_report.latest(rows), flush=True)
    load_report.report(args.output / "load.json")


if __name__ == "__main__":
    main()
