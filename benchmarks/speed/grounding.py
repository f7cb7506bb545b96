"""What `grounding=report` costs a reply, and how long its sources make other streams wait.

python -m benchmarks.speed.grounding --output results/grounding.json

Each round asks one of the help desk's questions with and without it, in a random order, and times
the whole request. Neither may use the prefix cache.
"""

import argparse
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.detection import support_answers
from benchmarks.harness import print_table, save, verdict
from benchmarks.speed.chat import GRANITE
from tests.support.server import Server, serve

AT_MOST = 1.15
SIZES = (40_000, 400_000)  # characters of sources: about 10,000 and 100,000 tokens


def timed_reply(server: Server, messages: list[Any], mode: str) -> tuple[float, int]:
    """Its seconds, and its sentences."""
    body = {"temperature": 0, "max_tokens": 64, "cache_salt": uuid.uuid4().hex}
    start = time.perf_counter()
    response = server.post(
        "/v1/chat/completions", messages=messages, vllm_xargs={"grounding": mode}, **body
    )
    seconds = time.perf_counter() - start
    return seconds, len(response.json()["choices"][0]["message"].get("sentences", ()))


def cost(server: Server, rounds: int) -> dict[str, Any]:
    noise, articles = random.Random(0), support_answers.articles()
    seconds: dict[str, list[float]] = {"off": [], "report": []}
    sentences = 0
    timed_reply(server, [{"role": "user", "content": "Hello"}], "report")  # warms up
    for asked in noise.sample([*support_answers.questions()], rounds):
        messages = support_answers.chat(articles[asked["article"]], asked["question"])
        for mode in noise.sample([*seconds], 2):
            taken, found = timed_reply(server, messages, mode)
            seconds[mode].append(taken)
            sentences += found
    off, report = map(np.array, seconds.values())
    ratio = report.sum() / off.sum()
    error = (report - ratio * off).std() / off.mean() / (rounds - 1) ** 0.5
    counts = {"rounds": rounds, "sentences": sentences, "seconds a plain reply": off.mean()}
    return counts | {"ratio": ratio, "standard error": error, "verdict": verdict(ratio, AT_MOST)}


def longest_wait(server: Server, size: int) -> dict[str, Any]:
    """Of the server's event loop, which every stream shares, while a written reply is judged."""
    texts = [article["text"] for article in support_answers.articles().values()]
    sources = "".join(f"<doc>{texts[at % len(texts)]}</doc>" for at in range(size // 200))[:size]
    messages = [{"role": "system", "content": sources}, {"role": "assistant", "content": texts[0]}]
    longest, begun = 0.0, time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        judging = pool.submit(server.post, "/v1/decoding/ground", messages=messages)
        while not judging.done():
            start = time.perf_counter()
            server.http.get("/version")
            longest = max(longest, time.perf_counter() - start)
            time.sleep(0.005)
    judging.result().raise_for_status()
    return {"characters": size, "seconds": time.perf_counter() - begun, "wait, ms": 1000 * longest}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--output", type=Path, required=True)
    args, config = parser.parse_args(), '{"grounding": "off", "passage_tag": "doc"}'
    flags = "--decoding", "plain", "--decoding-config", config, "--max-model-len", 1024
    with serve(args.model, *flags, "--kv-cache-memory-bytes", 2**29) as server:
        row, waits = cost(server, args.rounds), [longest_wait(server, size) for size in SIZES]
    save(args.output, model=args.model, cost=row, waits=waits)
    print_table([row])
    print_table(waits)


if __name__ == "__main__":
    main()
