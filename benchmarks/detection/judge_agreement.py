"""How often each grader agrees with the model-labelled grades of Granite's replies.

python -m benchmarks.detection.judge_agreement [--judge URL] --output results/judge
"""

import argparse
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.detection.support_answers import labelled
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Origin
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.entailment import Entailment
from eaacd_vllm.cli.eval.run.grading import matched
from eaacd_vllm.cli.eval.run.judge import Judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", metavar="URL", help="also measure this judge")
    parser.add_argument("--output", type=Path, required=True, help="a folder; use it to resume")
    args, task = parser.parse_args(), replace(TASKS["custom"], unanswerable=True)
    graded = [row for row in labelled() if "grade" in row]
    cases = [(Item(r["question"], answers=tuple(r["accepted"])), r["answer"]) for r in graded]
    journal = Journal(args.output, Origin(None, None))
    found = {"matching": [matched(task, item, text) for item, text in cases]}
    for grader in (Entailment(task), *([Judge(args.judge, None, None)] if args.judge else [])):
        with ThreadPool(32) as pool:
            found[grader.model] = pool.starmap(partial(grader.verdict, journal=journal), cases, 1)
    rows = []
    for name, grades in found.items():
        pairs = zip((row["grade"] for row in graded), grades, strict=True)
        pairs = [(label, grade) for label, grade in pairs if grade != "ungraded"]
        agreement = stats.proportion([label == grade for label, grade in pairs])
        slips = Counter(f"{label} as {grade}" for label, grade in pairs if label != grade)
        rows.append({"grader": name, "graded": len(pairs), **asdict(agreement), **slips})
    save(args.output / "judge.json", labels=Counter(row["grade"] for row in graded), rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
