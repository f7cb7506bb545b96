"""`report.html`: one page that loads nothing else and runs no script."""

import base64
import io
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version

from matplotlib.figure import Figure

from eaacd_vllm.cli.common import pages
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.report import plots
from eaacd_vllm.cli.eval.report.results import KINDS, ItemResult, Report, TaskResult

VERSION = 1
MOST_ITEMS = 5000  # of a task; a browser lays out more only slowly
_PLOT_INCHES = 4.2  # so that its letters keep their size on a phone
_MEANINGS = {
    "plain": "the usual way",
    "temper": "a control that only flattens the model's choices",
    "eaacd": "expert-aware adaptive contrast decoding, which sets a model's experts at odds",
    "cad": "context-aware decoding, which favours the words that the passage makes likelier",
    "dola": "a contrast between the model's last layer and an earlier one",
    "end": "a preference for words whose chance grows through the model's layers",
    "scmoe": "a contrast with the same model under a weaker choice of experts",
    "cd": "a contrast with a smaller model",
    "endorse": "an answer that is checked against other samples",
}


@dataclass(frozen=True)
class Listed:
    item: Item
    replies: dict[str, ItemResult]
    failed: list[int]  # the methods whose reply is not correct, by place
    differs: bool
    ungraded: bool


def _listed(task: TaskResult) -> list[Listed]:
    rows = [
        Listed(
            item,
            replies,
            failed=[
                at
                for at, x in enumerate(replies.values())
                if x.is_graded and not x.correct[task.metric]
            ],
            differs=len({reply.outcome for reply in replies.values()}) > 1,
            ungraded=not all(reply.is_graded for reply in replies.values()),
        )
        for item, replies in task.by_item()
    ]
    if len(rows) > MOST_ITEMS:
        rows.sort(key=lambda row: (not row.differs, not row.failed))
    return rows[:MOST_ITEMS]


def _plots(report: Report, task: TaskResult) -> dict[str, str]:
    """By their captions."""
    limits = " The dashed line is the limit that was set." if report.gates else ""
    confidence = "the mean log-probability of a reply's tokens"
    if task.asked[0].choices:
        confidence = "the best choice's lead over the next"
    figures = {
        f"Each method's rates, with their 95% intervals.{limits}": (
            plots.rates(task, report.gates, _PLOT_INCHES, report.failure)
        ),
        "How often the replies are wrong if the least confident are withheld. Confidence is "
        f"{confidence}.": (plots.coverage([task], _PLOT_INCHES)),
    }
    if len(task.methods) > 1:
        caption = "Each method against plain. Where a line crosses zero, the gap may be chance."
        figures[caption] = plots.differences([task], _PLOT_INCHES)
    return {caption: _data_uri(figure) for caption, figure in figures.items()}


def _data_uri(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def render(report: Report) -> str:
    names = {method.method.partition(":")[0] for method in report.tasks[0].methods}
    return pages.render(
        "eval/report/page.html",
        report=report,
        model=plots.short_name(report.model),
        sections=[(task, _plots(report, task), _listed(task)) for task in report.tasks],
        kinds=KINDS,
        meanings={name: text for name, text in _MEANINGS.items() if name in names},
        page_version=VERSION,
        release=version("eaacd-vllm"),
        today=date.today().isoformat(),
    )
