"""Simulated audits: how often the interval covers the true rate, and how often a gate errs.

python -m benchmarks.detection.audit_coverage --output results/audit_coverage.json
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import print_table, save
from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.audit.survey import Sample

MARKS = 50
SIZES = (60, 200, 5000)
RATES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 0.75)
LIMITS = (0.02, 0.05, 0.1, 0.2)
USEFUL = 1.8  # how far made-up replies score above the others, in deviations: an AUROC of 0.9
KINDS = ("useful", "noise", "no source", "no source, missed", "grown", "uniform picks")


def cuts_of(kind: str, truth: NDArray, random: np.random.Generator) -> list[tuple[NDArray, float]]:
    scores = random.normal(size=len(truth)) + (kind != "noise") * USEFUL * truth
    if kind.startswith("no source"):  # four in five of the made-up replies, and some greetings
        has_none = random.random(len(truth)) < np.where(truth, 0.8, 0.1)
        scores[has_none] = np.where(truth[has_none] * (kind == "no source"), 9, -9)
    if kind == "uniform picks":
        return [(random.permutation(len(truth)), 1.0)]
    # A log that grew between audits has bands for each part. The made-up replies came last.
    parts = np.array_split(np.arange(len(truth)), 4 if kind == "grown" else 1)
    cuts = ((x, survey.cut(scores[x], random, MARKS / n)) for n, x in enumerate(parts, 1))
    return [(part[order], density) for part, cut in cuts for order, density in cut]


def log_of(size: int, made_up: int) -> NDArray:
    return (np.arange(size) >= size - made_up).astype(float)


def coverage(kind: str, size: int, rate: float, audits: int, random: np.random.Generator) -> dict:
    truth = log_of(size, round(size * rate))
    samples = (Sample(survey.pick(cuts_of(kind, truth, random), MARKS)) for _ in range(audits))
    low, high = np.array([each.interval(truth) for each in samples]).T
    covers = ((low <= truth.mean()) & (truth.mean() <= high)).mean()
    return {"size": size, "rate": truth.mean(), "covers": covers, "width": (high - low).mean()}


def gate(kind: str, size: int, limit: float, audits: int, random: np.random.Generator) -> dict:
    """The log is over the limit by one reply. Where the gate cannot decide, the user marks as many
    as it advises, until it can."""
    truth, first, ever = log_of(size, int(size * limit) + 1), 0, 0
    for _ in range(audits):
        sample = Sample(survey.pick(cuts := cuts_of(kind, truth, random), MARKS))
        while (passed := sample.is_within(truth, limit)) is None:
            sample = Sample(
                survey.pick(cuts, sample.picks_to_decide(truth, limit)), sample.top_ups + 1
            )
        first, ever = first + (passed and not sample.top_ups), ever + passed
    return {"size": size, "limit": limit, "first": first / audits, "ever": ever / audits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--audits", type=int, default=1000, help="of each log")
    args, random = parser.parse_args(), np.random.default_rng(0)
    rows, details = [], {}
    for kind in KINDS:
        covered = [coverage(kind, *log, args.audits, random) for log in product(SIZES, RATES)]
        gates = [gate(kind, *log, args.audits, random) for log in product(SIZES, LIMITS)]
        details[kind] = {"coverage": covered, "gates": gates}
        rows.append(
            {
                "log": kind,
                "covers, least": min(each["covers"] for each in covered),
                "covers, mean": np.mean([each["covers"] for each in covered]),
                "width at 20%": next(x["width"] for x in reversed(covered) if x["rate"] == 0.2),
                "passes at once, most": max(each["first"] for each in gates),
                "passes in the end, most": max(each["ever"] for each in gates),
            }
        )
    save(args.output, rows=rows, details=details)
    print_table(rows)


if __name__ == "__main__":
    main()
