"""Which of a user's columns holds the question, the answer, the passage and the id."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables.rows import Record, is_blank
from eaacd_vllm.cli.tables.template import column_name
from eaacd_vllm.errors import UserError

# The first that a file has is taken.
SYNONYMS = {
    "question": (
        *("question", "questions", "prompt", "query", "input", "problem", "q"),
        *("user_input", "user_question", "user_query", "instruction"),
    ),
    "answer": (
        # Beside one of the first few, "answer" or "output" is what a model said.
        *("ground_truth", "ground_truths", "expected_output", "reference_answer", "ideal"),
        *("answer", "answers", "correct_answer", "correct_answers", "answer_key", "correct"),
        *("best_answer", "expected_answer", "expected", "target", "gold", "label", "reference"),
        *("output", "a", "gold_answer"),
        *("gold_answers", "accepted_answer", "accepted_answers"),
    ),
    "passage": (
        *("passage", "passages", "context", "contexts", "retrieved_passage", "retrieved_passages"),
        *("retrieved_context", "retrieved_contexts", "retrieval_context", "document", "documents"),
    ),
    "id": ("id", "question_id", "ticket_id", "case_id", "qid", "uid"),
}
# A column with one of these words is suggested, but never taken unasked.
_HINTS = {
    "question": {"question", "questions", "query", "prompt", "message"},
    "answer": {"answer", "answers", "expected", "truth"},
    "passage": {"passage", "passages", "context", "contexts", "chunk", "chunks", "retrieved"},
    "reply": {"reply", "response", "answer", "bot"},
    "id": {"id"},
}


@dataclass(frozen=True)
class Columns:
    named: Mapping[str, str]  # by role, from --column
    synonyms: Mapping[str, Sequence[str]] = field(default_factory=lambda: SYNONYMS)
    required: Collection[str] = ("question", "answer")
    _by_layout: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict, init=False)

    def preferring_filled(self, rows: Sequence[Record]) -> "Columns":
        """Where a role has several columns, one that is empty in every row is passed over."""
        present, synonyms = set().union(*{tuple(row.cells) for row in rows}), dict(self.synonyms)
        for role in synonyms:
            if len(found := self.candidates(role, present)) > 1:
                filled = [name for name in found if not all(_is_empty(row, name) for row in rows)]
                synonyms[role] = filled or found
        return replace(self, synonyms=synonyms)

    def names(self, role: str) -> Sequence[str]:
        return (column_name(self.named[role]),) if role in self.named else self.synonyms[role]

    def candidates(self, role: str, present: Collection[str]) -> list[str]:
        if role in self.named:
            return [name for name in self.names(role) if name in present]
        taken = {column_name(header) for header in self.named.values()}
        if "b" in present:
            taken.add("a")  # short for "answer" only where it is not the first of the choices
        return [name for name in self.synonyms[role] if name in present and name not in taken]

    def of(self, row: Record) -> dict[str, str]:
        """The row's column for each role that has one."""
        if (layout := tuple(row.cells)) not in self._by_layout:  # rows of JSON may differ in it
            found = {role: self.candidates(role, layout) for role in self.synonyms}
            self._by_layout[layout] = {role: names[0] for role, names in found.items() if names}
        return self._by_layout[layout]

    def check(self, rows: Sequence[Record], warn: Warn) -> None:
        """Refuse a file that lacks a column, and warn where the wrong one may have been taken."""
        layouts = dict.fromkeys(tuple(row.headers) for row in rows)
        headers = {column_name(header): header for layout in layouts for header in layout}
        for role in self.synonyms:
            found = [headers[name] for name in self.candidates(role, headers)]
            if not found and (role in self.required or role in self.named):
                cause = f"{rows[0].where}: no {self.named.get(role, role)!r} column."
                raise self.refusal(cause, list(headers.values()))
            if len(found) > 1 and role != "id":
                warn(
                    f"{found[0]!r} is taken as the {role}, and {found[1]!r} is not: "
                    f"{_flag(role, found[1])} changes that."
                )
        if not self.candidates("passage", headers) and (hint := _hint("passage", headers.values())):
            warn(f"{hint!r} is not taken as the passage: {_flag('passage', hint)} changes that.")

    def refusal(self, cause: str, headers: Sequence[str]) -> UserError:
        """With every flag that the file seems to need, so that it is refused only once."""
        present, flags = set(map(column_name, headers)), []
        for role in self.synonyms:
            hint = _hint(role, headers)
            needed = hint or role in self.required or role in self.named
            if needed and not self.candidates(role, present):
                flags.append(_flag(role, hint or "NAME"))
        listed = ", ".join(repr(header[:60]) for header in headers[:30])
        advice = f" Name the right ones with {' '.join(flags)}" if flags else ""
        return UserError(f"{cause} Its columns are {listed or 'unnamed'}.{advice}")


def _is_empty(row: Record, column: str) -> bool:
    return is_blank(cell := row.cells.get(column)) or cell == "[]"


def _hint(role: str, headers: Collection[str]) -> str | None:
    def fits(header: str) -> bool:
        words = set(column_name(header).split("_"))
        return (
            len(header) <= 60 and bool(words & _HINTS[role]) and ("id" in words) == (role == "id")
        )

    return next(filter(fits, headers), None)


def _flag(role: str, header: str) -> str:
    return f"--column {role}={shlex.quote(header)}"
