"""Ratios of time per token, and to the first token, on chat prompts asked of variants in turn.

python -m benchmarks.speed.paired options --output results/options.json

`load.py` times one variant after another, so a host whose speed drifts moves its ratios. Here each
round gives every variant the same questions, in a random order. `stock` needs the memory of two
servers.
"""

import argparse
import contextlib
import json
import math
import random
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoConfig

from benchmarks.harness import locate, print_table, save, verdict
from benchmarks.speed import chat
from tests.support.risk import risk_file
from tests.support.server import Server, serve

PLAIN = {"decoding": "plain"}
SERVERS = {"ours": ("--decoding", "eaacd,cad"), "stock": ()}


class Variant(NamedTuple):
    xargs: dict[str, Any]
    server: str = "ours"
    temperature: float = 0
    beside: dict[str, Any] | None = None  # the options of another request, which is not timed


class Suite(NamedTuple):
    rounds: int
    tokens: int
    ratios: list[tuple[str, str, float | None]]  # a variant, its baseline, and the most allowed


VARIANTS = {
    "plain": Variant(PLAIN),
    "plain, sampled": Variant(PLAIN, temperature=0.7),
    "default, sampled": Variant({}, temperature=0.7),
    "min_lambda 0.05, sampled": Variant({"eaacd_min_lambda": 0.05}, temperature=0.7),
    "no skip": Variant({"eaacd_skip": "off"}),
    "no skip, no shadow": Variant({"eaacd_skip": "off", "eaacd_shadow": "none"}),
    "cad, no skip": Variant({"decoding": "cad", "passage_tokens": [1, 20], "cad_skip": "off"}),
    "stock": Variant({}, "stock"),
    "risk": Variant(PLAIN | {"risk": "report"}),
    "plain beside plain": Variant(PLAIN, beside=PLAIN),
    "plain beside default": Variant(PLAIN, beside={}),
}
SUITES = {
    "options": Suite(
        rounds=12,
        tokens=32,
        ratios=[
            ("default, sampled", "plain, sampled", 1.6),
            ("min_lambda 0.05, sampled", "plain, sampled", 1.45),
            ("no skip", "plain", 2.15),
            ("cad, no skip", "plain", 2.05),
            ("plain beside default", "plain beside plain", None),
        ],
    ),
    # Many short rounds, since 3% is well within the drift of a long one.
    "risk": Suite(rounds=64, tokens=8, ratios=[("risk", "plain", 1.03)]),
    "stock": Suite(
        rounds=8,
        tokens=16,
        ratios=[("plain", "stock", None), ("no skip, no shadow", "stock", None)],
    ),
}


@contextlib.contextmanager
def neighbour(
    server: Server, xargs: dict[str, Any], prompt: list[int], tokens: int
) -> Iterator[None]:
    """Another request that is decoding meanwhile."""
    body = {"prompt": prompt, "max_tokens": 2 * tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "vllm_xargs": xargs}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        next(lines := response.raise_for_status().iter_lines())
        yield
        lines.close()
    server.wait_for(lambda: not server.metric("vllm:num_requests_running"))


def ask(
    server: Server, variant: Variant, prompts: list[list[int]], tokens: int, seed: int
) -> dict[str, Any]:
    """Times the first request's tokens, over the steps in which every request was decoding."""
    body = {
        "prompt": prompts,
        "max_tokens": tokens,
        "temperature": variant.temperature,
        "seed": seed,
        "cache_salt": uuid.uuid4().hex,  # else another round or variant would cache the prompt
        "ignore_eos": len(prompts) > 1,  # keeps a batch whole; a lone answer stays real text
        "vllm_xargs": variant.xargs,
        "stream": True,
        "return_token_ids": True,
    }
    counters = ("eaacd_tokens_total", "eaacd_skipped_tokens_total")
    before = [server.metric(name, method="eaacd") for name in counters]
    begun, arrivals = {}, []
    with contextlib.ExitStack() as stack:
        if variant.beside is not None:
            stack.enter_context(neighbour(server, variant.beside, prompts[0], tokens))
        start = time.perf_counter()
        response = stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                begun.setdefault(choice["index"], time.perf_counter() - start)
                if choice["index"] == 0 and len(begun) == len(prompts):
                    arrivals.append((time.perf_counter(), len(choice["token_ids"])))
    after = [server.metric(name, method="eaacd") for name in counters]
    generated, skipped = np.subtract(after, before).tolist()
    return {
        "ms": 1000 * (arrivals[-1][0] - arrivals[0][0]),
        "first_token_ms": 1000 * np.mean([*begun.values()]),
        "steps": sum(count for _, count in arrivals[1:]),
        "contrast_tokens": generated,
        "skipped": skipped,
    }


def measure(model: str, suite: Suite, deadline: float) -> Iterator[tuple[str, dict[str, Any]]]:
    names = sorted({name for *pair, _ in suite.ratios for name in pair})
    flags = (
        *("--max-model-len", 256 + 2 * suite.tokens, "--kv-cache-memory-bytes", 2**29),
        *("--max-num-seqs", 2),
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        probe = np.ones(AutoConfig.from_pretrained(model).hidden_size)
        config = {"risk_model": risk_file(folder, model, "plain", probe)}
        observed = any("risk" in VARIANTS[name].xargs for name in names)
        extra = ("--decoding-config", json.dumps(config)) if observed else ()
        servers = {
            key: stack.enter_context(serve(model, *flags, *SERVERS[key], *extra))
            for key in sorted({VARIANTS[name].server for name in names})
        }
        prompts = chat.prompts(next(iter(servers.values())))

        def run(name: str, first: int, tokens: int) -> dict[str, Any]:
            variant = VARIANTS[name]
            own = [prompts[first % len(prompts)]]
            return ask(servers[variant.server], variant, own, tokens, seed=first + 1)

        for name in names:
            run(name, -1, 4)  # warms up
        for round_ in range(suite.rounds):
            for name in random.Random(round_).sample(names, len(names)):
                yield name, run(name, round_, suite.tokens)
            if time.monotonic() > deadline:
                return


def summary(rounds: dict[str, list[dict[str, Any]]], suite: Suite) -> Iterator[dict[str, Any]]:
    """A ratio is of total times per token: a median would leave out the texts that skip least."""

    def each(name: str, key: str) -> np.ndarray:
        return np.array([entry[key] for entry in rounds[name]])

    for *pair, limit in suite.ratios:
        ms, base_ms = (each(name, "ms").sum() / each(name, "steps").sum() for name in pair)
        ours, base = (each(name, "ms") / each(name, "steps") for name in pair)
        by_round, error = ours / base, (ours - base * ms / base_ms).std() / base_ms
        tokens, skipped = (each(pair[0], key).sum() for key in ("contrast_tokens", "skipped"))
        yield {
            "variant": pair[0],
            "against": pair[1],
            "ms per token": ms,
            "its baseline": base_ms,
            "share skipped": skipped / tokens if tokens else None,
            "ratio": ms / base_ms,
            "standard error": error / (len(base) - 1) ** 0.5 if len(base) > 1 else None,
            "first token, ms": each(pair[0], "first_token_ms").mean(),
            "its baseline's": each(pair[1], "first_token_ms").mean(),
            "lowest round": by_round.min(),
            "highest round": by_round.max(),
            "at most": limit,
            "verdict": limit and verdict(ms / base_ms, limit),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", default=chat.GRANITE)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--tokens", type=int, help="the most in an answer")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no round after this")
    args = parser.parse_args()
    usual = SUITES[args.suite]
    suite = Suite(args.rounds or usual.rounds, args.tokens or usual.tokens, usual.ratios)
    if suite.rounds < 1 or suite.tokens < 8:
        parser.error("--rounds must be 1 or more, and --tokens 8 or more")

    rounds: dict[str, list[dict[str, Any]]] = {}
    for name, entry in measure(locate(args.model), suite, time.monotonic() + 60 * args.minutes):
        rounds.setdefault(name, []).append(entry)
        print(json.dumps({"variant": name, **entry}), flush=True)
    rows = list(summary(rounds, suite))
    save(args.output, model=args.model, suite=args.suite, rounds=rounds, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
