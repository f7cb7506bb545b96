"""Which of a user's columns holds the question, the answer, the passage and the id."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data.tables import Record
from eaacd_vllm.evaluation.data.template import column_name
from eaacd_vllm.evaluation.warning import Warn

# The first that a file has is taken.
SYNONYMS = {
    "question": (
        *("question", "questions", "prompt", "query", "input", "problem", "q"),
        *("user_input", "user_question", "user_query"),
    ),
    "answer": (
        *("answer", "answers", "correct_answer", "correct_answers", "answer_key", "correct"),
        *("best_answer", "expected_answer", "expected", "target", "gold", "label", "reference"),
        *("output", "a", "ground_truth", "ground_truths", "expected_output", "gold_answer"),
        *("gold_answers", "reference_answer", "accepted_answer", "accepted_answers"),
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
    "id": {"id"},
}


@dataclass(frozen=True)
class Columns:
    named: Mapping[str, str]  # by role, from --column

    def names(self, role: str) -> Sequence[str]:
        return (column_name(self.named[role]),) if role in self.named else SYNONYMS[role]

    def candidates(self, role: str, present: Collection[str]) -> list[str]:
        if role in self.named:
            return [name for name in self.names(role) if name in present]
        taken = {column_name(header) for header in self.named.values()}
        if "b" in present:
            taken.add("a")  # short for "answer" only where it is not the first of the choices
        return [name for name in SYNONYMS[role] if name in present and name not in taken]

    def of(self, row: Record) -> dict[str, str]:
        """The row's column for each role that has one."""
        return {role: found[0] for role in SYNONYMS if (found := self.candidates(role, row.cells))}

    def check(self, rows: Sequence[Record], warn: Warn) -> None:
        """Refuse a file that lacks a column, and warn where the wrong one may have been taken."""
        layouts = dict.fromkeys(tuple(row.headers) for row in rows)
        headers = {column_name(header): header for layout in layouts for header in layout}
        for role in SYNONYMS:
            found = [headers[name] for name in self.candidates(role, headers)]
            if not found and (role in ("question", "answer") or role in self.named):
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
        for role in SYNONYMS:
            hint = _hint(role, headers)
            needed = hint or role in ("question", "answer") or role in self.named
            if needed and not self.candidates(role, present):
                flags.append(_flag(role, hint or "NAME"))
        listed = ", ".join(repr(header[:60]) for header in headers[:30])
        advice = f" Name the right ones with {' '.join(flags)}" if flags else ""
        return UserError(f"{cause} Its columns are {listed or 'unnamed'}.{advice}")


def _hint(role: str, headers: Collection[str]) -> str | None:
    def fits(header: str) -> bool:
        words = set(column_name(header).split("_"))
        return (
            len(header) <= 60 and bool(words & _HINTS[role]) and ("id" in words) == (role == "id")
        )

    return next(filter(fits, headers), None)


def _flag(role: str, header: str) -> str:
    return f"--column {role}={shlex.quote(header)}"
