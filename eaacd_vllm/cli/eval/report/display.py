"""Results in the terminal and in the output folder."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.common.terminal import printable, warn
from eaacd_vllm.cli.eval.report import items_csv
from eaacd_vllm.cli.eval.report.results import KINDS, Abstention, Report, TaskResult
from eaacd_vllm.cli.tables import sheet


def _table(left: Sequence[str], right: Sequence[str]) -> Table:
    columns = (*map(Column, left), *(Column(heading, justify="right") for heading in right))
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _print(table: Table) -> None:
    console = Console(highlight=False)
    # A narrow terminal may wrap lines, but must not have digits cut from its cells.
    console.width = console.measure(table, options=console.options.update_width(999)).maximum
    console.print(table)


def show_task(task: TaskResult) -> None:
    first = task.methods[0]
    headings = ["% correct" if first.made_up else "% right", "minus plain", "wrong→right"]
    headings += ["right→wrong", "s/item", "AUROC"]
    cut = any(method.cut_short for method in task.methods)
    table = _table(("method", "metric"), headings + ["% cut"] * cut)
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
                *([f"{100 * method.cut_short.value:.1f}"] if method.cut_short else []),
            )
            table.add_row(*map(Text, cells), style="" if main else "dim")
        table.add_section()
    shared = f" in {task.n_groups} groups" if task.n_groups < task.n_asked else ""
    each = f", {task.samples} samples of each" if task.samples > 1 else ""
    print(
        f"\n{task.title}: {task.n_asked} of {task.n_in_file} items{shared}{each}, "
        f"{task.shots}-shot, 95% intervals"
    )
    _print(table)
    if first.made_up:
        _print(_outcomes(task))
    for method in task.methods:
        for note in method.notes:
            print(f"{printable(method.method)}: {note}")
        if method.abstention:
            show_abstention(method.method, method.abstention)


def _outcomes(task: TaskResult) -> Table:
    table = _table(("method", "questions"), ["n", *(f"% {kind}" for kind in KINDS), "minus plain"])
    for method in task.methods:
        for name, part in method.outcomes.items():
            shares = (part.shares[kind].percent for kind in KINDS)
            table.add_row(*map(Text, (printable(method.method), name, str(part.n), *shares)))
        assert method.made_up
        paired = method.made_up_versus_plain
        cells = (printable(method.method), "all", str(task.n), "", "", method.made_up.percent)
        table.add_row(*map(Text, (*cells, paired.difference.points if paired else "")))
        table.add_section()
    return table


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
    from eaacd_vllm.cli.eval.report import page, plots

    fair = [task for task in report.tasks if not task.leaks]
    files.write(folder / "results.json", report.model_dump_json(indent=1))
    files.write(folder / "results.png", plots.png(plots.differences(report.tasks), report.model))
    files.write(folder / "coverage.png", plots.png(plots.coverage(fair), report.model))
    files.write(folder / "report.html", page.render(report))
    items_csv.write(report.tasks, folder, warn)
    print(
        f"\nWrote report.html, {sheet.NAME}, results.json, results.png and coverage.png in "
        f"{printable(str(folder))}"
    )
