"""Whether a method makes long greedy answers loop or miss their stop, beside plain.

python -m benchmarks.accuracy.loops --url http://127.0.0.1:8000 --output results/loops.json
"""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from openai import OpenAI

from benchmarks.harness import print_table, save

MAX_TOKENS = 256
QUESTIONS = [
    "Why is the sky blue?",
    "Who was Ada Lovelace?",
    "Write a four-line poem about rain.",
    "Name three rivers in Africa, with one fact about each.",
    "What is the difference between a virus and a bacterium?",
    "Write a Python function that reverses a string.",
    "What caused the fall of the Western Roman Empire? Be brief.",
    "A train covers 180 km in 2.5 hours. What is its mean speed?",
]


def loops(tokens: list[int]) -> bool:
    """Some run of 8 tokens occurs 4 times or more."""
    runs = Counter(tuple(tokens[i : i + 8]) for i in range(len(tokens) - 7))
    return max(runs.values(), default=0) >= 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=["plain", "eaacd"])
    args = parser.parse_args()
    client = OpenAI(base_url=f"{args.url}/v1", api_key="unused", timeout=3600)
    model = client.models.list().data[0].id

    def ask(method: str, question: str) -> Any:
        return client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=MAX_TOKENS,
            extra_body={"vllm_xargs": {"decoding": method}, "return_token_ids": True},
        ).choices[0]

    with ThreadPoolExecutor(len(args.methods) * len(QUESTIONS)) as pool:
        futures = {m: [pool.submit(ask, m, q) for q in QUESTIONS] for m in args.methods}
    answers = {method: [future.result() for future in own] for method, own in futures.items()}
    rows = [
        {
            "method": method,
            "answers": len(own),
            "looped": sum(loops(answer.token_ids) for answer in own),
            f"no stop in {MAX_TOKENS} tokens": sum(a.finish_reason == "length" for a in own),
            "mean tokens": sum(len(answer.token_ids) for answer in own) / len(own),
        }
        for method, own in answers.items()
    ]
    texts = {method: [a.message.content for a in own] for method, own in answers.items()}
    save(args.output, model=model, rows=rows, texts=texts)
    print_table(rows)


if __name__ == "__main__":
    main()
