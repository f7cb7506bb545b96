"""Results as figures."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.stats import Estimate
from eaacd_vllm.cli.eval.report.results import LimitCheck, MethodResult, TaskResult

_STYLE = rc_context(
    {
        "text.parse_math": False,  # a "$" in a name is a dollar
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
    }
)


def short_name(model: str) -> str:
    """A checkpoint's name, where the server gives a path too long for a title."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)/snapshots/", model):
        return "/".join(cached.groups())
    return "/".join(Path(model).parts[-2:])


@_STYLE
def png(figure: Figure, model: str) -> bytes:
    figure.suptitle(short_name(model))
    figure.savefig(image := io.BytesIO(), format="png", dpi=130)
    return image.getvalue()


def _interval(axes: Axes, row: int, found: Estimate, colour: str, alpha: float = 1) -> None:
    axes.hlines(row, 100 * found.low, 100 * found.high, color=colour, alpha=alpha)
    axes.plot(100 * found.value, row, "o", markersize=4, color=colour, alpha=alpha, clip_on=False)


@_STYLE
def rates(task: TaskResult, checks: Sequence[LimitCheck], inches: float, failure: str) -> Figure:
    """Each method's share of correct and of made-up replies, against the limits that were set."""
    panels = {("correct", "--fail-under"): [m.accuracy[task.metric] for m in task.methods]}
    if made_up := [method.made_up for method in task.methods if method.made_up]:
        panels[failure, "--max-made-up"] = made_up
    limits = {check.flag: 100 * check.limit for check in checks}
    figure = Figure(figsize=(inches, len(panels) * (0.9 + 0.22 * len(task.methods))))
    for number, ((name, flag), estimates) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, number)
        for row, found in enumerate(estimates):
            _interval(axes, row, found, f"C{row}")
        if flag in limits:
            axes.axvline(limits[flag], color="0.2", linestyle="--", linewidth=1)
            axes.set_title(f"Dashed: {flag} {limits[flag]:g}%", fontsize=9)
        axes.set_yticks(range(len(estimates)), [method.method for method in task.methods])
        axes.set(xlim=(0, 100), ylim=(len(estimates) - 0.5, -0.5), xlabel=f"% of replies: {name}")
        axes.grid(axis="x", color="0.92")
    return figure


@_STYLE
def differences(tasks: Sequence[TaskResult], inches: float = 8) -> Figure:
    """Each method's paired difference from plain; or, where plain ran alone, its accuracy."""
    paired, narrow = any(len(task.methods) > 1 for task in tasks), inches < 6
    figure = Figure()
    axes = figure.subplots()
    labels: list[str] = []
    headings: list[int] = []
    colours = {"plain": "C0"} if narrow else {}  # as in the plots beside it
    for task in tasks:
        if not narrow:
            headings.append(len(labels))
            labels.append(f"{task.title} ({task.metric}, n = {task.n})")
        for method in task.methods[paired:]:
            found = (
                method.versus_plain[task.metric].difference
                if paired
                else method.accuracy[task.metric]
            )
            family = method.method if narrow else method.method.partition(":")[0]
            colour = colours.setdefault(family, f"C{len(colours)}")
            _interval(axes, len(labels), found, colour, 0.4 if task.leaks else 1)
            labels.append(method.method)
    axes.axvline(0, color="0.4", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    for row in headings:
        axes.get_yticklabels()[row].set_fontweight("bold")
        axes.axhline(row - 0.5, color="0.9", linewidth=0.8, zorder=0)
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    measure = "Points of accuracy over plain" if paired else "Accuracy in percent"
    axes.set_xlabel(measure if narrow else f"{measure}, with 95% intervals")
    figure.set_size_inches(inches, 1.1 + 0.19 * len(labels))
    return figure


@_STYLE
def coverage(tasks: Sequence[TaskResult], inches: float = 5) -> Figure:
    """The error rate among the answers kept, as the least confident are withheld."""
    columns = min(3, len(tasks))
    rows = -(-len(tasks) // columns)
    legend = 0.1 * max(len(task.methods) for task in tasks)
    figure = Figure(figsize=(inches * columns, (3.7 + legend) * rows))
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, number)
        for index, method in enumerate(task.methods):
            _curves(axes, task, method, index)
        axes.set(xlim=(0, 100), ylim=(-1, 101), title=task.title if len(tasks) > 1 else "")
        axes.set(xlabel="Coverage: % of questions answered", ylabel="% of those answers wrong")
        axes.grid(color="0.92")
        if axes.lines:  # there are none if no reply has a grade
            axes.legend(
                fontsize=8, frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.45, -0.2)
            )
    return figure


def _curves(axes: Axes, task: TaskResult, method: MethodResult, index: int) -> None:
    # Where a risk model is shown, both curves leave out the questions it was fitted on.
    held_out = [item for item in method.items if item.risk is not None]
    label, colour = method.method, f"C{index}"
    if not (items := held_out or [item for item in method.items if item.is_graded]):
        return
    wrong = [not item.correct[task.metric] for item in items]
    levels, kept, error = stats.error_by_coverage(wrong, [-item.confidence for item in items])
    name = f"{label}, by log-probability" if held_out else label
    axes.plot(100 * kept, 100 * error, ":" if held_out else "-", color=colour, label=name)
    scale, levels = f"Answer if {label}'s confidence is at least", -levels
    if held_out:
        levels, kept, error = stats.error_by_coverage(wrong, [item.risk or 0 for item in items])
        axes.plot(100 * kept, 100 * error, color=colour, label=f"{label}, by risk")
        scale = f"Answer if {label}'s risk is at most"
    if (found := method.abstention) and found.error_when_answering and found.threshold:
        point = 100 * found.coverage.value, 100 * found.error_when_answering.value
        axes.plot(*point, "o", color=colour, label=f"threshold: risk {found.threshold:.2f}")
    if index:
        return
    if found and found.error_rate:
        target = 100 * found.error_rate
        axes.axhline(target, color="0.2", linestyle="--", linewidth=1, label=f"target: {target:g}%")
    ticks = np.unique(np.searchsorted(kept, [0.2, 0.4, 0.6, 0.8, 1]))
    top = axes.secondary_xaxis("top")
    top.set_xticks(100 * kept[ticks], [f"{level:z.2f}" for level in levels[ticks]])
    top.set_xlabel(scale)
