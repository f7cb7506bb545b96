"""Results in the terminal and in the output folder."""

import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from eaacd_vllm.client import printable
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data.dataset import Dataset
from eaacd_vllm.evaluation.report.results import Abstention, Report, TaskResult
from eaacd_vllm.evaluation.report.stats import Estimate


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def warn_of_cues(data: Dataset, consequence: str) -> None:
    if data.cues:
        cues = "; ".join(map(str, data.cues))
        warn(f"{data.task.name} gives answers away by a format cue: {cues}. {consequence}")


def show_task(task: TaskResult) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("method")
    table.add_column("metric")
    for heading in ("% right", "minus plain", "wrong→right", "right→wrong", "s/item", "AUROC"):
        table.add_column(heading, justify="right")
    for metric in sorted(task.methods[0].accuracy, key=lambda metric: metric != task.metric):
        for method in task.methods:
            paired, seconds = method.versus_plain.get(metric), method.seconds_per_item
            main = metric == task.metric
            cells = (
                printable(method.method),
                metric,
                method.accuracy[metric].percent,
                paired.difference.points if paired else "",
                str(paired.wrong_to_right) if paired else "",
                str(paired.right_to_wrong) if paired else "",
                f"{seconds:.3f}" if main and seconds is not None else "",
                _auroc(method.auroc, ".2f") if main else "",
            )
            table.add_row(*map(Text, cells), style="" if main else "dim")
        table.add_section()
    console = Console(highlight=False)
    # A narrow terminal may wrap lines, but must not have digits cut from its cells.
    console.width = console.measure(table, options=console.options.update_width(999)).maximum
    print(f"\n{task.title}: {task.n} of {task.n_in_file} items, {task.shots}-shot, 95% intervals")
    console.print(table)
    for method in task.methods:
        if method.cut_off:
            print(
                f"{printable(method.method)}: in {method.cut_off} items the right choice has a "
                "token outside the plausibility cut-off. Each such token scores -9999; "
                ":plausibility=0 turns the cut-off off."
            )
        if empty := sum(not item.answer for item in method.items):
            print(
                f"{printable(method.method)}: {empty} answers were empty, and count as wrong. "
                "--chat, --shots or --template may suit the model better."
            )
        if method.abstention:
            show_abstention(method.method, method.abstention)


def show_abstention(label: str, found: Abstention) -> None:
    error = found.error_when_answering
    print(
        f"Risk model on {found.n} held-out answers of {printable(label)}:\n"
        f"  AUROC                       {_auroc(found.auroc, '.3f')}\n"
        f"  mean log-probability alone  {_auroc(found.auroc_of_logprob, '.3f')}\n"
        f"  difference                  {_auroc(found.auroc_gain, '+z.3f')}\n"
        f"  % wrong                     {found.error.percent}, "
        f"predicted {100 * found.mean_risk:.1f}\n"
        f"  % answered                  {found.coverage.percent}\n"
        f"  % wrong among those         {error.percent if error else 'n/a'}"
    )


def _auroc(estimate: Estimate | None, spec: str) -> str:
    return estimate.format(spec) if estimate else "n/a"


def save(report: Report, folder: Path) -> None:
    from eaacd_vllm.evaluation.report import plots  # slow to import

    try:
        (folder / "results.json").write_text(report.model_dump_json(indent=1), encoding="utf-8")
        plots.plot_differences(report.tasks, report.model, folder / "results.png")
        plots.plot_coverage(report.tasks, report.model, folder / "coverage.png")
    except OSError as error:
        raise UserError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    print(f"\nWrote results.json, results.png and coverage.png in {printable(str(folder))}")
