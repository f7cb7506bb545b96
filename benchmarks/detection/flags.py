"""How well the checker flags and cites, at its own threshold, on sources that its fit never saw.

python -m benchmarks.detection.flags fresh --output results/flags_fresh.json
python -m benchmarks.detection.flags articles --output results/flags_articles.json
python -m benchmarks.detection.flags ragtruth --data RAGTRUTH --output results/flags_ragtruth.json

A .jsonl file beside the output has every sentence. Its `answer` counts the lines of its data file
from 0, or in RAGTruth the answers to its source, whose digest is its `group`.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks.detection import support_answers
from benchmarks.harness import ON_GPU, print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.tune.checker import examples, fit, ragtruth
from eaacd_vllm.cli.tune.checker.examples import CONTRADICTS, INVENTED, UNCLEAR, Example
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile

FILES = {"fresh": support_answers.FRESH, "articles": support_answers.HELP_DESK}
Row = dict[str, Any]


def judged(checker: Checker, example: Example) -> Row:
    (verdict,) = checker.judge([(example.sources, example.claim)])
    return {
        **{"part": example.origin, "group": example.group, "label": example.label},
        **dict(zip(("answer", "start", "end"), example.place, strict=True)),
        "unsupported": round(verdict.unsupported, 4),
        "not_entailed": round(1 - verdict.entailment, 6),
        "contradicted": verdict.contradicted,
        "makes_claim": verdict.makes_claim,
        "cites": bool(verdict.citations),
    }


def parts(rows: list[Row]) -> dict[str, list[Row]]:
    """All of the clearly labelled rows, and those of each language or task if there are several."""
    found = defaultdict(list)
    for row in rows:
        if row["label"] != UNCLEAR:
            found["all"].append(row)
            found[row["part"]].append(row)
    return found if len(found) > 2 else {"all": found["all"]}


def figures(rows: list[Row], score: str, threshold: float) -> dict[str, str]:
    labels, groups, scores = ([row[key] for row in rows] for key in ("label", "group", score))
    return fit.figures(labels, groups, scores, threshold)


def shown(rows: list[Row], threshold: float) -> list[Row]:
    """What a client sees of each kind of sentence."""

    def percent(among: list[Row], successes: list[bool]) -> str | None:
        groups = np.unique([row["group"] for row in among], return_inverse=True)[1].tolist()
        return stats.proportion(successes, groups).format(".0f", 100) if among else None

    found = []
    for label in sorted({row["label"] for row in rows}):
        own = [row for row in rows if row["label"] == label]
        flags = [row["unsupported"] >= threshold for row in own]
        cites = [row["cites"] and not flag for row, flag in zip(own, flags, strict=True)]
        found.append({"label": label, "sentences": len(own), "% flagged": percent(own, flags)})
        found[-1]["% cited"] = percent(own, cites)
        if label in (INVENTED, CONTRADICTS):
            flagged = [row for row, flag in zip(own, flags, strict=True) if flag]
            named = percent(flagged, [row["contradicted"] for row in flagged])
            found[-1]["% of flags whose reason is contradicted"] = named
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=[*FILES, "ragtruth"])
    parser.add_argument("--data", type=Path, help="RAGTruth's folder (default: download)")
    parser.add_argument("--unmarked", type=float, default=examples.UNMARKED_SHARE, metavar="SHARE")
    parser.add_argument("--checker", help="a file from eaacd tune --checker (default: the shipped)")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    file = CheckerFile.load(args.checker)
    if args.set in FILES:
        found = list(support_answers.examples(FILES[args.set]))
    else:
        sources = ragtruth.unseen(ragtruth.load(args.data), file.fitted_on)
        found = [each for source in sources for each in examples.of_ragtruth(source, args.unmarked)]
    checker = Checker(file, "cuda" if ON_GPU else "cpu")
    rows = [judged(checker, example) for example in tqdm(found, mininterval=10)]
    ways = {"checker": ("unsupported", file.threshold), "own verdict": ("not_entailed", 0.5)}
    table = [
        {"part": part, "by": name} | figures(own, *way)
        for part, own in parts(rows).items()
        for name, way in ways.items()
    ]
    seen = shown(rows, file.threshold)
    settings = {"threshold": file.threshold, "dtype": checker.model.dtype, "model": file.model}
    save(args.output, **settings, figures=table, shown=seen)
    args.output.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print_table(table)
    print_table(seen)


if __name__ == "__main__":
    main()
