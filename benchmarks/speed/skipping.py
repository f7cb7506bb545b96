"""How many greedy chat tokens the exact skip and `eaacd_min_lambda` save, and how many they change.

python -m benchmarks.speed.skipping --output results/skipping.json

The questions are answered with the skip on, and with it off and a trace. `eaacd_min_lambda` changes
a token of that text where the trace has a smaller lambda and a token that is not the plain one.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import locate, print_table, save
from benchmarks.speed import chat
from tests.support.server import serve

MIN_LAMBDAS = (0.01, 0.02, 0.05, 0.1, 0.2)
LEAST_TOKENS = 2000


def answer(model: str, max_tokens: int) -> tuple[Any, Any, float]:
    """The choices with the skip on and off, and how many tokens skipped."""
    flags = (
        *("--decoding", "eaacd", "--dtype", "float32", "--max-model-len", 128 + max_tokens),
        *("--max-num-seqs", 2 * len(chat.QUESTIONS), "--kv-cache-memory-bytes", 2**30),
    )
    with serve(model, *flags, timeout=7200) as server, ThreadPoolExecutor() as pool:
        prompts, body = chat.prompts(server), {"max_tokens": max_tokens, "ignore_eos": False}
        on = pool.submit(server.complete, prompts, {"eaacd_skip": "on"}, **body)
        off = server.complete(prompts, {"eaacd_skip": "off"}, "/v1/decoding/explain", **body)
        return on.result(), off, server.metric("eaacd_skipped_tokens_total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=chat.GRANITE)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=68)
    args = parser.parse_args()

    on, off, skipped = answer(locate(args.model), args.max_tokens)
    pairs = [
        pair
        for ours, full in zip(on, off, strict=True)
        for pair in itertools.zip_longest(ours["token_ids"], full["token_ids"])
    ]
    changed = sum(ours != full for ours, full in pairs)
    rows = [{"skip": "exact", "tokens": len(pairs), "skipped": int(skipped), "changed": changed}]
    trace = [entry for choice in off for entry in choice["trace"]]
    for min_lambda in (*MIN_LAMBDAS, 1):
        under = [entry for entry in trace if entry["lambda"] < min_lambda]
        rows.append(
            {
                "skip": f"eaacd_min_lambda={min_lambda}",
                "tokens": len(trace),
                "skipped": len(under),
                "changed": sum(entry["token_id"] != entry["plain_token_id"] for entry in under),
            }
        )
    texts = {"on": [c["text"] for c in on], "off": [c["text"] for c in off]}
    save(args.output, model=args.model, rows=rows, texts=texts)
    print_table([row | {"share skipped": row["skipped"] / row["tokens"]} for row in rows])
    if changed:
        raise SystemExit("MISSED: the answers differ with the skip on.")
    if len(pairs) < LEAST_TOKENS:
        raise SystemExit(f"Not judged: under {LEAST_TOKENS:,} tokens; raise --max-tokens.")


if __name__ == "__main__":
    main()
