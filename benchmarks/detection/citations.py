"""How often the first citation is right, on Verifiability-Granular (Phukan et al.).

python -m benchmarks.detection.citations --data verigran/dev.jsonl --output results/citations.json

Each row has a sentence of an answer, its source as a list of sentences, and those that people said
it rests on. A citation is right if it overlaps one of them. This measures only the search for the
text to cite, so it needs no model. The checker then cites that text if it entails the sentence.
"""

import argparse
import json
import random
import re
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.observers.grounding.checker import Claim
from eaacd_vllm.observers.grounding.checker.evidence import Index

WINDOW_WORDS = 300


def window(sentences: list[str], around: int, noise: random.Random) -> range:
    """About `WINDOW_WORDS` of them, with the one `around` at a random place."""
    first, last, leftwards = around, around + 1, noise.random()
    while len(" ".join(sentences[first:last]).split()) < WINDOW_WORDS:
        if (first, last) == (0, len(sentences)):
            break
        if first and (last == len(sentences) or noise.random() < leftwards):
            first -= 1
        else:
            last += 1
    return range(first, last)


def first_citation_is_right(row: dict[str, Any], shown: range, gold: set[int]) -> bool | None:
    """None if nothing is cited. The source is joined, so our own splitting is part of the test."""
    sentences = [row["passages"][place] for place in shown]
    cited = Index([" ".join(sentences)]).find(Claim(row["chunk"]), 0, len).quotes
    if not cited:
        return None
    edges = [0, *accumulate(len(sentence) + 1 for sentence in sentences)]
    spans = ((edges[n], edges[n + 1] - 1) for n, place in enumerate(shown) if place in gold)
    return any(start < cited[0].end and cited[0].start < end for start, end in spans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args, noise = parser.parse_args(), random.Random(0)
    outcomes: dict[str, list[bool | None]] = {"300-word windows": [], "whole sources": []}
    for row in map(json.loads, args.data.read_text(encoding="utf-8").splitlines()):
        gold = {int(number) - 1 for number in re.findall(r"\[ (\d+) ", row["summary"])}
        if not gold:  # two rows name no sentence
            continue
        shown = window(row["passages"], min(gold), noise), range(len(row["passages"]))
        for found, places in zip(outcomes.values(), shown, strict=True):
            found.append(first_citation_is_right(row, places, gold))
    rows = [
        {"sources": name, "sentences": len(found), "right": found.count(True)}
        | {"not cited": found.count(None), **asdict(stats.proportion([*map(bool, found)]))}
        for name, found in outcomes.items()
    ]
    save(args.output, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
