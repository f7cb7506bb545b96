"""An evaluation's rows in `items.csv`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.eval.report.results import TaskResult
from eaacd_vllm.cli.tables import sheet
from eaacd_vllm.cli.tables.sheet import Marks, as_text
from eaacd_vllm.errors import UserError

HEADERS = (
    *("id", "question", "expected", "method", "reply", "outcome", "your mark", "correct"),
    *("cut off", "answerable", "confidence", "risk", "passage", "task", "key", "version"),
)


def _rows(task: TaskResult, marks: Marks) -> Iterator[list[object]]:
    for item, replies in task.by_item():
        for method, reply in replies.items():
            assert reply.outcome
            texts = (reply.id, item.question, item.expected, method, reply.answer, reply.outcome)
            correct = reply.correct[task.metric] if reply.is_graded else None
            flags, key = (correct, reply.cut, item.answerable), item.reply_key(reply.answer)
            yield [
                *map(as_text, texts),
                reply.mark or marks.get(key),
                *({True: "yes", False: "no", None: ""}[flag] for flag in flags),
                *(None if x is None else round(x, 4) for x in (reply.confidence, reply.risk)),
                as_text(item.passage),
                task.title,
                # The letter shows whether the outcome was typed over, and keeps a spreadsheet
                # from taking the key for a number.
                reply.outcome[0] + key,
                sheet.VERSION,
            ]


def write(tasks: Sequence[TaskResult], folder: Path, warn: Warn) -> None:
    marks: Marks = {}
    with suppress(UserError):  # a sheet that cannot be read is kept beside the new one
        marks = sheet.load_marks(folder)  # any that were saved during this run count next time
    sheet.write_rows(HEADERS, (row for task in tasks for row in _rows(task, marks)), folder, warn)
