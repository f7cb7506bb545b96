"""Puts other tools' files into plain columns: nested fields, chats, Alpaca and promptfoo."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables import wire
from eaacd_vllm.cli.tables.rows import Record, is_blank
from eaacd_vllm.cli.tables.template import column_name

# Their fields count as columns. Others need their whole name, as in metadata.source.
_WRAPPERS = ("vars", "inputs", "outputs", "reference_outputs")
_NOT_NESTED = ("choices", "options", "option", "choice", "answer", "answers")
_DEEPEST = 3
_PROMPTFOO_COLUMN = re.compile(r"__expected\d*")
_ASSERTION = re.compile(r"([a-z][a-z-]*)(?:\([\d.]+\))?(?::\s*(.*))?", re.S)
_ONE_TEXT, _ANY_TEXT = ("equals", "contains", "icontains"), ("contains-any", "icontains-any")
_OTHER_ASSERTION = re.compile(
    r"not-.*|is-(json|html|sql|xml|refusal|valid-.*)|i?contains-.*|llm-.*|model-graded-.*"
    r"|context-.*|rouge-.*|starts-with|answer-relevance|g-eval|regex|similar|javascript|python|ruby"
    r"|fn|eval|grade|factuality|levenshtein|bleu|gleu|meteor|cost|latency|perplexity.*|classifier"
    r"|moderation|webhook|file|package"
)


def unnested(row: Record, named: Collection[str]) -> Record:
    """With a column for each nested field. A list's entries get one only if it is `named`."""
    if not any(isinstance(cell, dict | list) for cell in row.cells.values()):
        return row
    added: dict[str, Any] = {}
    for header in row.headers:
        if (name := column_name(header)) not in _NOT_NESTED:
            for path, value in _fields(header, row.cells[name], named, _DEEPEST):
                is_wrapped = name in _WRAPPERS and path.count(".") == 1
                added |= {path: value} | ({path.partition(".")[2]: value} if is_wrapped else {})
    return _with(row, added)


def _fields(path: str, value: Any, named: Collection[str], depth: int) -> Iterator[tuple[str, Any]]:
    inner: Any = value.items() if isinstance(value, dict) else ()
    if isinstance(value, list) and any(n.startswith(f"{column_name(path)}_") for n in named):
        inner = enumerate(value)
    for key, field in inner if depth else ():
        yield f"{path}.{key}", field
        yield from _fields(f"{path}.{key}", field, named, depth - 1)


def _with(row: Record, added: dict[str, Any]) -> Record:
    """A column that the row has filled stays as it is."""
    new = {h: cell for h, cell in added.items() if is_blank(row.cells.get(column_name(h)))}
    cells = row.cells | {column_name(header): cell for header, cell in new.items()}
    return replace(row, cells=cells, headers=tuple(dict.fromkeys([*row.headers, *new])))


def from_chat(row: Record, has_answer: bool, warn: Warn) -> Record:
    """With a chat's last question in place of the chat."""
    names = ("messages", "input", "prompt")
    if not (column := next((name for name in names if wire.is_chat(row.cells.get(name))), None)):
        return row
    turns = [each for each in wire.turns(row.cells[column]) if each["role"] != wire.ATTACHMENT]
    if has_reply := turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns or turns[-1]["role"] != "user":
        row.refuse(f"{column!r} does not end with a user's question; `eaacd audit` reads chat logs")
    if len(turns) > 1:
        warn(f"Only the last question in {column!r} is asked; --system gives a prompt.")
    if has_reply and not has_answer:
        row.refuse(
            f"{column!r} ends with a reply, and no column holds an accepted answer. `eaacd audit` "
            "judges a bot's own replies. If these are the true answers, give --column "
            f"answer={column}.{len(row.cells[column]) - 1}.content"
        )
    cells = {name: cell for name, cell in row.cells.items() if name != column}
    headers = [header for header in row.headers if column_name(header) != column]
    return _with(replace(row, cells=cells, headers=headers), {"question": turns[-1]["content"]})


def from_alpaca(row: Record) -> Record:
    """Its question is an instruction, and the input that this is about."""
    if "instruction" not in row.cells or row.cells.keys() & {"question", "prompt", "query"}:
        return row
    asked = "\n\n".join(filter(None, map(row.prose, ("instruction", "input"))))
    column = "input" if "input" in row.cells else "instruction"
    return replace(row, cells=row.cells | {column: asked})


def from_promptfoo(row: Record) -> Record:
    """Its expected value is an assertion, of which we can run those that look for a text."""
    headers = [header for header in row.headers if _PROMPTFOO_COLUMN.fullmatch(header)]
    listed = row.cells.get("assert")
    if not (headers or isinstance(listed, list)):
        return row
    written = filter(None, (row.prose(column_name(header)) for header in headers))
    assertions = [*map(_assertion, written), *(listed if isinstance(listed, list) else ())]
    if len(assertions) > 1:
        row.refuse(f"{len(assertions)} of promptfoo's assertions must all hold; we can run one")
    answers: Any = []
    for each in assertions:
        kind, value = (each.get("type"), each.get("value")) if isinstance(each, dict) else (each, 0)
        if kind not in (*_ONE_TEXT, *_ANY_TEXT):
            row.refuse(
                f"we cannot run promptfoo's assertion {kind!r:.40}, only "
                f"{', '.join((*_ONE_TEXT, *_ANY_TEXT))}"
            )
        if kind in _ONE_TEXT:
            answers = [value]
        else:
            answers = value.split(",") if isinstance(value, str) else value
    return _with(replace(row, cells=row.cells | {"expected": None}), {"expected": answers})


def _assertion(written: str) -> dict[str, str]:
    found = _ASSERTION.fullmatch(written)
    if found and found[2] is not None and found[1] in (*_ONE_TEXT, *_ANY_TEXT):
        return {"type": found[1], "value": found[2]}
    is_named = found and (found[2] is not None or found[1].startswith(("is-", "contains-", "not-")))
    if found and is_named and _OTHER_ASSERTION.fullmatch(found[1]):
        return {"type": found[1]}
    return {"type": "equals", "value": written}
