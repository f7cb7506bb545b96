"""Runs of `eaacd eval` as one Markdown table, also counting short answers alone as right.

An answer is right if it contains the gold one, so copying more of the passage can pass for a gain.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.eval.report.results import MethodResult, Report, TaskResult

MOST_WORDS = 6
HEADINGS = (
    *("Task", "Method", "% right", "minus plain", "Fixed / broken", "Mean words"),
    *(f"% right in {MOST_WORDS} words", "minus plain", "Cut off"),
)


def right_and_short(method: MethodResult) -> list[bool]:
    return [i.correct["acc"] and len(i.answer.split()) <= MOST_WORDS for i in method.items]


def rows(name: str, task: TaskResult) -> Iterator[list[object]]:
    plain = task.methods[0]
    groups = [item.group for item in plain.items]
    for method in task.methods:
        paired, short = method.versus_plain.get("acc"), right_and_short(method)
        yield [
            "" if paired else f"{name}, {task.n:,}",
            f"`{method.method}`",
            method.accuracy["acc"].percent,
            paired and paired.difference.points,
            paired and f"{paired.wrong_to_right} / {paired.right_to_wrong}",
            f"{fmean(len(item.answer.split()) for item in method.items):.1f}",
            f"{fmean(short) * 100:.1f}",
            paired and stats.compare(right_and_short(plain), short, groups).difference.points,
            sum(bool(item.cut) for item in method.items),
        ]


def main(folders: list[Path]) -> None:
    table = [
        row
        for folder in folders
        for task in Report.model_validate_json((folder / "results.json").read_bytes()).tasks
        for row in rows(folder.name if task.task == "custom" else task.task, task)
    ]
    print(tabulate(table, HEADINGS, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
