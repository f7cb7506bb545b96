"""The audit's `items.csv`: writes it, and moves the marks that were typed into it to the ledger."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.judging import Judged
from eaacd_vllm.cli.audit.ledger import BandEntry, Ledger, Mark, PicksEntry, members
from eaacd_vllm.cli.audit.logs import Logged
from eaacd_vllm.cli.audit.results import Surveyed
from eaacd_vllm.cli.common.pages import visible
from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables import sheet
from eaacd_vllm.cli.tables.rows import Record
from eaacd_vllm.errors import UserError

HEADERS = (
    *("id", "to mark", "your mark", "question", "reply", "what the bot was given"),
    *("flagged sentences", "citations", "withhold would", "score", "weight"),
    *("not judged because", "where", "key", "version"),
)
# Yes, no, 1 and 0 are refused, since they could mean either.
SPELLINGS: dict[str, sheet.Grade] = {
    **dict.fromkeys(("supported", "right", "correct", "ok", "declined"), "right"),
    **dict.fromkeys(("made up", "made-up", "made_up", "unsupported", "wrong"), "made up"),
}
_NO_QUESTION = ("supported", "made up", "made-up", "unsupported")  # no customer writes these
_CUT = "[The sources are too long for this cell. --mark shows all of them.]\n\n"


@dataclass
class Sheets:
    ledger: Ledger
    replies: Sequence[Logged]
    warn: Warn

    def read(self, copy: Path | None = None) -> None:
        """Stores every mark that is new."""
        folder = self.ledger.path.parent
        if (path := folder / sheet.NAME).is_file():
            try:
                self._take(path, sheet.rows_of(path))
            except UserError as error:
                raise UserError(f"{error} {path} is left as it is.") from None
        if copy:
            self._take(copy, sheet.rows_of(copy))
        for path in reversed(sheet.set_aside(folder)):  # theirs count where there is no later mark
            try:
                self._take(path, sheet.rows_of(path), only_unmarked=True)
            except UserError as error:
                self.warn(f"{error} The marks in that file are not read.")

    def write(self, surveyed: Surveyed, threshold: float, blind: Collection[int]) -> None:
        """The `blind` replies are shown without anything that the checker said of them."""
        folder = self.ledger.path.parent

        def is_stored(rows: list[Record]) -> bool:
            """The sheet is read once more, since it may have been saved just now."""
            self._take(folder / sheet.NAME, rows)
            return not _is_old(rows)

        order = surveyed.queue + surveyed.unpicked
        rows = (self._row(surveyed, at, threshold, at in blind) for at in order)
        sheet.write_rows(HEADERS, rows, folder, self.warn, is_stored)

    def _row(self, surveyed: Surveyed, at: int, threshold: float, is_blind: bool) -> list[object]:
        judged, weight = surveyed.judged[at], float(surveyed.weights[at])
        logged, given = judged.logged, views.given(judged.request)
        sources, chat = ("\n\n".join(map(": ".join, each)) for each in (given.sources, given.chat))
        context = f"{_CUT if len(sources) > 30_000 else ''}{sources or 'No source.'}\n\n{chat}"
        history = self.ledger.history.get(logged.key, [])
        return [
            sheet.as_text(logged.id),
            "yes" if weight else "",
            history[-1].mark if history else "",
            *map(sheet.as_text, (given.question, logged.reply, context.strip())),
            *([None] * 4 if is_blind or judged.fault else _checker_cells(judged, threshold)),
            round(weight, 2) or None,
            *map(sheet.as_text, (judged.fault, logged.where)),
            # The letter keeps a spreadsheet from taking it for a number. The count tells a mark
            # that was typed in from one that is only out of date.
            f"k{logged.key}-{len(history)}" if history else f"k{logged.key}",
            sheet.VERSION,
        ]

    def _take(self, path: Path, rows: list[Record], only_unmarked: bool = False) -> None:
        if _is_old(rows):
            rows = self._with_current_keys(rows)
            self._take_picks(rows)
        questions = {each.key: each.question for each in self.replies}
        marks = sheet.marks_in([self._aligned(row, questions) for row in rows], SPELLINGS)
        new = []
        for cell, grade in marks.items():
            key, _, count = cell.partition("-")
            seen = int(count) if count.isdecimal() else 0  # how many marks the sheet knew of
            verdict = "supported" if grade == "right" else "made up"
            mark = Mark.model_validate({"key": key, "mark": verdict, "by": f"{path.name}, {seen}"})
            history = self.ledger.history.get(key, [])
            is_known = any(each.mark == verdict for each in history[max(0, seen - 1) :])
            is_retyped = history and history[-1].by == mark.by and history[-1].mark != verdict
            if not (only_unmarked and history) and (is_retyped or not is_known):
                new.append(mark)
        self.ledger.add(*new)

    def _aligned(self, row: Record, questions: dict[str, str]) -> Record:
        """A mark that was typed one column off is put where it belongs."""
        question = questions.get(_key(row))
        for column in ("to_mark", "question"):
            typed = " ".join(str(row.cells.get(column)).casefold().split()).rstrip(".")
            is_typed = column == "to_mark" or (question and typed not in question.casefold())
            if typed in (SPELLINGS if is_typed else () if question else _NO_QUESTION):
                self.warn("Some marks are one column away from 'your mark'. They count.")
                return replace(row, cells=row.cells | {"your_mark": typed})
        return row

    def _with_current_keys(self, rows: list[Record]) -> list[Record]:
        """Release 0.2.0 read some rows otherwise, and so gave them other keys. Such a row is one
        of this log's replies if it shows that reply and all that came before it."""
        keys, by_id = {each.key for each in self.replies}, defaultdict(list)
        for each in self.replies:
            by_id[_letters(each.id)].append(each)

        def current(row: Record) -> Iterator[Record]:
            reply, context = (
                _letters(str(row.cells.get(name))) for name in ("reply", "what_the_bot_was_given")
            )
            for each in by_id[_letters(str(row.cells.get("id")))] if _key(row) not in keys else ():
                texts = [*each.documents, *(turn["content"] for turn in each.earlier)]
                shown = all(_letters(text) in context for text in texts)
                if shown and reply.endswith(_letters(each.reply)):
                    yield replace(row, cells=row.cells | {"key": f"k{each.key}"})

        return [next(current(row), row) for row in rows]

    def _take_picks(self, rows: list[Record]) -> None:
        """Release 0.2.0 kept its bands only in the sheet. A band's picks share a weight, which
        gives its size, and the bands divide the replies by score."""
        random = np.random.default_rng(0)
        rows = [row for row in rows if _key(row) and _number(row, "score") is not None]
        rows.sort(key=lambda row: (-(_number(row, "score") or 0), not _number(row, "weight")))
        picks: dict[float, list[str]] = defaultdict(list)
        others: list[str] = []
        for row, name in zip(rows, members([*map(_key, rows)]), strict=True):
            (picks[weight] if (weight := _number(row, "weight")) else others).append(name)
        count = sum(map(len, picks.values()))
        placed = {name for entry in self.ledger.bands for name in entry.band}
        for weight, names in picks.items():
            more = max(0, round(weight * len(names)) - len(names))
            band, others = names + random.permutation(others[:more]).tolist(), others[more:]
            if placed.isdisjoint(band):
                self.ledger.add(
                    PicksEntry(picked=names, wanted=count),
                    BandEntry(band=band, density=len(names) / len(band) * len(rows) / count),
                )


def _checker_cells(judged: Judged, threshold: float) -> list[object]:
    """Under "flagged sentences", "citations", "withhold would" and "score"."""
    split = [(text, entry) for text, entry in views.parts(judged, threshold) if entry]
    flagged = [text for text, entry in split if entry["flagged"]]
    cited = [text for _, entry in split if not entry["flagged"] for text in entry["quotes"]]
    texts = (sheet.as_text("\n".join(each)) for each in (flagged, dict.fromkeys(cited)))
    return [*texts, views.withheld(judged, threshold)[0], round(judged.score, 4)]


def _is_old(rows: list[Record]) -> bool:
    return "weight" in rows[0].cells and "withhold_would" not in rows[0].cells


def _key(row: Record) -> str:
    return row.prose("key")[1:].partition("-")[0]


def _number(row: Record, column: str) -> float | None:
    try:
        return float(text.replace(",", ".")) if (text := row.prose(column)) else None
    except ValueError:
        row.refuse(f"{column!r} must be a number, not {text[:20]!r}")


def _letters(text: str) -> str:
    """What is left of a text however a spreadsheet has saved it."""
    return re.sub("[^a-z0-9]", "", visible(text).lower())
