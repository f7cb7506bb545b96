"""How often a judge, and text matching, agree with the model-labelled grades of Granite's replies.

python -m benchmarks.detection.judge_agreement --url URL --output results/judge
"""

import argparse
from collections import Counter
from dataclasses import asdict, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmarks.detection.support_answers import labelled
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Origin
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.asker import Reply
from eaacd_vllm.cli.eval.run.grading import grade_answer
from eaacd_vllm.cli.eval.run.judge import Judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="of the judge")
    parser.add_argument("--output", type=Path, required=True, help="a folder; use it to resume")
    args, task = parser.parse_args(), replace(TASKS["custom"], unanswerable=True)
    graded = [row for row in labelled() if "grade" in row]
    cases = [(Item(r["question"], answers=tuple(r["accepted"])), r["answer"]) for r in graded]
    judge, journal = Judge(args.url, None, None), Journal(args.output, Origin(None, None))
    with ThreadPool(32) as pool:
        judged = pool.starmap(lambda item, text: judge.verdict(item, text, journal), cases, 1)
    matched = [grade_answer(task, item, Reply(text, 0, 0)).kind for item, text in cases]
    rows = []
    for grader, grades in ((judge.model, judged), ("text matching", matched)):
        pairs = list(zip((row["grade"] for row in graded), grades, strict=True))
        agreement = stats.proportion([label == grade for label, grade in pairs])
        slips = Counter(f"{label} as {grade}" for label, grade in pairs if label != grade)
        rows.append({"grader": grader, "replies": len(pairs), **asdict(agreement), **slips})
    save(args.output / "judge.json", labels=Counter(row["grade"] for row in graded), rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
