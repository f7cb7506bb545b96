"""Results as figures."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from eaacd_vllm.evaluation.report import stats
from eaacd_vllm.evaluation.report.results import TaskResult

_STYLE = rc_context(
    {
        "text.parse_math": False,  # a "$" in a name is a dollar
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "savefig.dpi": 130,
    }
)


def _short(model: str) -> str:
    """A checkpoint's name, where the server gives a path too long for a title."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)/snapshots/", model):
        return "/".join(cached.groups())
    return "/".join(Path(model).parts[-2:])


@_STYLE
def plot_differences(tasks: Sequence[TaskResult], model: str, path: Path) -> None:
    """Each method's paired difference from plain; or, where plain ran alone, its accuracy."""
    paired = any(len(task.methods) > 1 for task in tasks)
    figure = Figure()
    axes = figure.subplots()
    labels: list[str] = []
    headings: list[int] = []
    colours: dict[str, str] = {}
    for task in tasks:
        headings.append(len(labels))
        labels.append(f"{task.title} ({task.metric}, n = {task.n})")
        for method in task.methods[paired:]:
            found = (
                method.versus_plain[task.metric].difference
                if paired
                else method.accuracy[task.metric]
            )
            colour = colours.setdefault(method.method.partition(":")[0], f"C{len(colours)}")
            alpha = 0.4 if task.leaks else 1
            axes.hlines(len(labels), 100 * found.low, 100 * found.high, color=colour, alpha=alpha)
            axes.plot(100 * found.value, len(labels), "o", markersize=4, color=colour, alpha=alpha)
            labels.append(method.method)
    axes.axvline(0, color="0.4", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    for row in headings:
        axes.get_yticklabels()[row].set_fontweight("bold")
        axes.axhline(row - 0.5, color="0.9", linewidth=0.8, zorder=0)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    measure = "Points of accuracy over plain" if paired else "Accuracy in percent"
    axes.set_xlabel(f"{measure}, with 95% intervals")
    figure.suptitle(_short(model))
    figure.set_size_inches(8, 1.1 + 0.19 * len(labels))
    figure.savefig(path)


@_STYLE
def plot_coverage(tasks: Sequence[TaskResult], model: str, path: Path) -> None:
    """The error rate among the answers kept, as the least confident are withheld."""
    tasks = [task for task in tasks if not task.leaks]
    columns = min(3, len(tasks))
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=(1.5 + 4 * columns, 0.4 + 3.4 * rows))
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, number)
        for i, method in enumerate(task.methods):
            # Where a risk model is shown, both curves leave out the questions it was fitted on.
            held_out = [item for item in method.items if item.risk is not None]
            items = held_out or method.items
            wrong = [not item.correct[task.metric] for item in items]
            _, coverage, error = stats.error_by_coverage(wrong, [-it.confidence for it in items])
            name = f"{method.method}, by log-probability" if held_out else method.method
            axes.plot(100 * coverage, 100 * error, f"C{i}{':' if held_out else '-'}", label=name)
            if held_out:
                _, coverage, error = stats.error_by_coverage(wrong, [it.risk or 0 for it in items])
                axes.plot(100 * coverage, 100 * error, f"C{i}", label=f"{method.method}, by risk")
            if (found := method.abstention) and found.error_when_answering:
                point = 100 * found.coverage.value, 100 * found.error_when_answering.value
                axes.plot(*point, "ko", label=f"{method.method}, at the threshold")
        axes.set(xlim=(0, 100), ylim=(0, 101), title=task.title)
        axes.set(xlabel="Coverage: % of questions answered", ylabel="% of those answers wrong")
        axes.grid(color="0.92")
        axes.legend(fontsize=8, frameon=False)
    figure.suptitle(_short(model))
    figure.savefig(path)
