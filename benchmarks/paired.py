"""Time per token for one request, with stock vLLM and ours both up and asked in turn.

python -m benchmarks.paired ibm-granite/granite-3.1-1b-a400m-instruct --output results/paired.json

`load.py` times one variant after another, so a host whose speed drifts moves its ratios. Here each
ratio is taken within a round of a few seconds a variant. It needs the memory of two servers.
"""

import argparse
import random
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, save
from benchmarks.load import EAACD, bench
from tests.support.server import serve

PROMPT_TOKENS, NEW_TOKENS = 256, 16
VARIANTS = ("stock", "plain", "none", "query")
RATIOS = (("plain", "stock"), ("none", "stock"), ("query", "stock"), ("query", "plain"))


def measure(model: str, rounds: int) -> dict[str, list[float]]:
    flags = (
        *("--max-model-len", PROMPT_TOKENS + NEW_TOKENS, "--max-num-seqs", 1),
        *("--kv-cache-memory-bytes", 2**30, "--no-enable-prefix-caching"),
    )
    with serve(model, *flags) as stock, serve(model, *flags, "--decoding", "eaacd") as ours:

        def time(variant: str, new_tokens: int) -> float:
            server, xargs = (stock, {}) if variant == "stock" else (ours, EAACD[variant])
            return bench(server, xargs, PROMPT_TOKENS, new_tokens, 1, 1)["median_tpot_ms"]

        times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
        for variant in VARIANTS:
            time(variant, 2)  # warms up
        for seed in range(rounds):
            for variant in random.Random(seed).sample(VARIANTS, len(VARIANTS)):
                times[variant].append(time(variant, NEW_TOKENS))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model

    times = measure(model, max(args.rounds, 1))
    series = {f"{variant}, ms per token": np.array(own) for variant, own in times.items()}
    series |= {f"{a} / {b}": np.divide(times[a], times[b]) for a, b in RATIOS}
    rows = [
        {"": name, "median": np.median(own), "lowest": own.min(), "highest": own.max()}
        for name, own in series.items()
    ]
    save(args.output, model=args.model, ms_per_token=times)
    print_table(rows)


if __name__ == "__main__":
    main()
