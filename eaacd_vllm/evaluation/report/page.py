"""`report.html`: one page that loads nothing else and runs no script."""

import base64
import io
import json
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure

from eaacd_vllm.evaluation.data.item import Item
from eaacd_vllm.evaluation.report import plots, sheet
from eaacd_vllm.evaluation.report.results import KINDS, ItemResult, Report, TaskResult

VERSION = 1
MOST_ITEMS = 5000  # of a task; a browser lays out more only slowly
_PLOT_INCHES = 4.2  # so that its letters keep their size on a phone


@dataclass(frozen=True)
class Listed:
    item: Item
    replies: dict[str, ItemResult]
    failed: bool
    differs: bool


def _listed(task: TaskResult) -> list[Listed]:
    rows = [
        Listed(
            item,
            replies,
            failed=not all(reply.correct[task.metric] for reply in replies.values()),
            differs=len({reply.outcome for reply in replies.values()}) > 1,
        )
        for item, replies in task.by_item()
    ]
    if len(rows) > MOST_ITEMS:
        rows.sort(key=lambda row: (not row.differs, not row.failed))
    return rows[:MOST_ITEMS]


def _plots(report: Report, task: TaskResult) -> dict[str, str]:
    """By their captions."""
    figures = {
        "Each method's rates. A line is the 95% interval, and a dashed one a limit that was set.": (
            plots.rates(task, report.gates, _PLOT_INCHES)
        ),
        "How often the replies are wrong if the least confident are withheld. Confidence is the "
        "mean log-probability of a reply's tokens, or the best choice's lead over the next.": (
            plots.coverage([task], _PLOT_INCHES)
        ),
    }
    if len(task.methods) > 1:
        caption = "Each method against plain. Where a line crosses zero, the gap may be chance."
        figures[caption] = plots.differences([task], _PLOT_INCHES)
    return {caption: _data_uri(figure) for caption, figure in figures.items()}


def _data_uri(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def render(report: Report) -> str:
    def asset(name: str) -> str:
        return (files("eaacd_vllm.evaluation.report") / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: sheet.visible(value) if type(value) is str else value,
    )
    environment.filters |= {
        "expected": sheet.expected,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
    }
    return environment.from_string(asset("page.html")).render(
        report=report,
        model=plots.short_name(report.model),
        sections=[(task, _plots(report, task), _listed(task)) for task in report.tasks],
        kinds=KINDS,
        style=asset("page.css"),
        page_version=VERSION,
        release=version("eaacd-vllm"),
        today=date.today().isoformat(),
    )
