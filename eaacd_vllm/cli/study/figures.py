"""One figure per study, drawn from its summary alone."""

import io
import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from eaacd_vllm.cli.study.experts import OUTCOMES
from eaacd_vllm.cli.study.layers import EXITS

Summary = dict[str, Any]


def draw(study: str, summary: Summary, model: str) -> bytes:
    figure = Figure(figsize=(8, 4), layout="constrained")
    title = {"layers": _layers, "experts": _experts, "groups": _groups}[study](figure, summary)
    figure.suptitle(f"{title}\n{model}; 95% intervals", fontsize=11, parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()


def _layers(figure: Figure, summary: Summary) -> str:
    axes = figure.subplots()
    for name, label in EXITS.items():
        _curve(axes, summary["layers"], summary[name]["jsd"], label)
    axes.axhline(math.log(2), color="grey", linestyle=":", label="ln 2, the most it can be")
    axes.set(ylabel="JSD from the last layer (nats)", ylim=(0, 0.72))
    axes.legend(frameon=False, loc="lower left")
    return f"Divergence of early exits, over {summary['questions']} answers"


def _experts(figure: Figure, summary: Summary) -> str:
    for axes, (name, title) in zip(
        figure.subplots(1, 2, sharey=True), OUTCOMES.items(), strict=True
    ):
        found = summary[name]
        axes.set_title(f"{title}: {found['questions'] if found else 0} questions", fontsize=10)
        if found:
            _curve(axes, found["layers"], found["distance"], "Measured")
            axes.plot(found["layers"], found["chance"], ":", color="grey", label="Prompts shuffled")
            axes.legend(frameon=False, loc="upper left")
    figure.axes[0].set(ylabel="L2 distance of selection frequencies", ylim=(0, None))
    return "Change in routing when the system prompt asks for a wrong answer"


def _groups(figure: Figure, summary: Summary) -> str:
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _bars(left, summary["preference"], "p(right) − p(wrong)")
    _bars(right, summary["reliability"], "Mean reliability T")
    return f"What each group of experts prefers, over {summary['items']} items"


def _curve(axes: Axes, layers: list[int], estimate: Summary, label: str) -> None:
    (line,) = axes.plot(layers, estimate["value"], marker="o", markersize=3, label=label)
    if estimate["low"] is not None:
        colour = line.get_color()
        axes.fill_between(layers, estimate["low"], estimate["high"], color=colour, alpha=0.2, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("Layer")


def _bars(axes: Axes, estimates: dict[str, Summary], label: str) -> None:
    names = {"high": "High group", "low": "Low groups", "model": "The model"}
    for (source, estimate), colour in zip(estimates.items(), ("C0", "C1", "silver"), strict=False):
        axes.bar(names[source], estimate["value"], width=0.6, color=colour)
        if estimate["low"] is not None:
            axes.vlines(names[source], estimate["low"], estimate["high"], color="black")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_ylabel(label)
