"""Results in the terminal and in the output folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import tabulate

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.common.terminal import printable, warn
from eaacd_vllm.cli.eval.report import items_csv
from eaacd_vllm.cli.eval.report.results import KINDS, Abstention, Report, TaskResult
from eaacd_vllm.cli.tables import sheet

Row = dict[str, str]  # by heading


def show_task(task: TaskResult) -> None:
    shared = f" in {task.n_groups} groups" if task.n_groups < task.n_asked else ""
    each = f", {task.samples} samples of each" if task.samples > 1 else ""
    print(
        f"\n{task.title}: {task.n_asked} of {task.n_in_file} items{shared}{each}, "
        f"{task.shots}-shot, 95% intervals"
    )
    _print(_accuracies(task))
    if task.methods[0].made_up:
        _print(_outcomes(task))
    for method in task.methods:
        for note in method.notes:
            print(f"{printable(method.method)}: {note}")
        if method.abstention:
            _show_abstention(method.method, method.abstention)


def _print(rows: Iterable[Row]) -> None:
    """The first two columns are names, and the rest are figures."""
    tabulate.MIN_PADDING = 0  # or the table is wider than most terminals
    align = {"stralign": "right", "colalign": ("left", "left")}
    print(f"\n{tabulate.tabulate(rows, 'keys', disable_numparse=True, **align)}\n")


def _accuracies(task: TaskResult) -> Iterator[Row]:
    """The task's own metric comes first, and has the figures that are the same for all."""
    for metric in sorted(task.methods[0].accuracy, key=lambda metric: metric != task.metric):
        for method in task.methods:
            row = {"method": printable(method.method), "metric": metric}
            row["% correct" if method.made_up else "% right"] = method.accuracy[metric].percent
            paired = method.versus_plain.get(metric)
            row["minus plain"] = paired.difference.points if paired else ""
            row["wrong→right"] = str(paired.wrong_to_right) if paired else ""
            row["right→wrong"] = str(paired.right_to_wrong) if paired else ""
            if metric == task.metric:
                seconds = method.seconds_per_item
                row["s/item"] = "" if seconds is None else f"{seconds:.3f}"
                row["AUROC"] = _auroc(method.auroc, ".2f")
            if method.cut_short:
                row["% cut"] = f"{100 * method.cut_short.value:.1f}"
            yield row


def _outcomes(task: TaskResult) -> Iterator[Row]:
    for method in task.methods:
        label, paired = printable(method.method), method.made_up_versus_plain
        for name, part in method.outcomes.items():
            shares = {f"% {kind}": part.shares[kind].percent for kind in KINDS}
            yield {"method": label, "questions": name, "n": str(part.n)} | shares
        assert method.made_up
        whole = {"% made up": method.made_up.percent}
        whole["minus plain"] = paired.difference.points if paired else ""
        yield {"method": label, "questions": "all", "n": str(task.n)} | whole


def _show_abstention(label: str, found: Abstention) -> None:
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
