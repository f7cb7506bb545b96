"""Simulated audits of RAGTruth's QA answers, with its annotators' marks as the truth.

python -m benchmarks.detection.audit_coverage RUN/results.json --output results/audit.json

The input is from `eaacd tune --grounding`, whose scores come from fits that never saw that source.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, save
from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.common import stats

AUDITS, MARKS = 1000, 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fit", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    args, random = parser.parse_args(), np.random.default_rng(0)
    answers = json.loads(args.fit.read_text())["tasks"]["QA"]["answers"]
    scores, truth = np.array(answers["scores"]), np.array(answers["unsupported"], float)

    def audited(by: np.ndarray) -> stats.Estimate | None:
        return survey.rate(survey.pick(by, random.random(len(by)), MARKS), truth)

    ways = {
        "the probe": lambda: audited(scores),
        "pure noise": lambda: audited(random.random(len(scores))),
        "uniform picks": lambda: stats.wilson(random.choice(truth, MARKS, False).mean(), MARKS),
    }
    rows = []
    for name, audit in ways.items():
        found = np.array([[*vars(audit()).values()] for _ in range(AUDITS)])
        value, low, high = found.T
        covers = ((low <= truth.mean()) & (truth.mean() <= high)).mean()
        rows.append(
            {"picks by": name, "covers": covers, "width": (high - low).mean(), "mean": value.mean()}
        )
    save(args.output, answers=len(truth), rate=truth.mean(), rows=rows)
    print(f"{len(truth)} answers, of which {truth.mean():.1%} have an unsupported sentence")
    print_table(rows)


if __name__ == "__main__":
    main()
