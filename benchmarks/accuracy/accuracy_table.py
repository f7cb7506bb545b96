"""Join the runs of accuracy.sh into one Markdown table, one figure and one verdict."""

import sys
from pathlib import Path

from tabulate import tabulate

from eaacd_vllm.cli.eval.data.tasks import TASKS, Metric
from eaacd_vllm.cli.eval.report import plots
from eaacd_vllm.cli.eval.report.results import MethodResult, Report, TaskResult
from eaacd_vllm.cli.eval.report.verdict import verdict

HEADINGS = ("Task", "n", "Method", "acc", "minus plain", "acc_norm", "minus plain")


def metric_cells(method: MethodResult, metric: Metric) -> list[str]:
    accuracy, paired = method.accuracy.get(metric), method.versus_plain.get(metric)
    return [accuracy.percent if accuracy else "", paired.difference.points if paired else ""]


def row(task: TaskResult, method: MethodResult) -> list[str]:
    paired, seconds = method.versus_plain.get(task.metric), method.seconds_per_item
    return [
        *(("", "") if paired else (task.title, str(task.n))),
        f"`{method.method}`",
        *metric_cells(method, "acc"),
        *metric_cells(method, "acc_norm"),
        f"{paired.wrong_to_right} / {paired.right_to_wrong}" if paired else "",
        "" if seconds is None else f"{seconds:.2f}",
    ]


def main(output: Path) -> None:
    paths = sorted(output.glob("*/results.json"))
    reports = [Report.model_validate_json(path.read_bytes()) for path in paths]
    tasks = [task for report in reports for task in report.tasks]
    tasks.sort(key=lambda task: (list(TASKS).index(task.task), -task.n))
    header = [*HEADINGS, "Fixed / broken", "s/item"]
    rows = [row(task, method) for task in tasks for method in task.methods]
    print(tabulate(rows, header, tablefmt="github", disable_numparse=True))
    print(f"\n{verdict(tasks)}")
    (output / "results.png").write_bytes(plots.png(plots.differences(tasks), reports[0].model))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
