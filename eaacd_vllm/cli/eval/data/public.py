"""Rows of the public data sets as items, in each of the forms in which they are published."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

import yaml

from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.tables.rows import Record, json_row
from eaacd_vllm.errors import UserError


def _texts(row: Record, values: object, what: str) -> tuple[str, ...]:
    if not isinstance(values, list):
        row.refuse(f"{what!r} must be a list")
    return tuple(row.as_text(value, what) for value in values)


def _index(row: Record, column: str, labels: str) -> int:
    label = row.text(column).strip().lower()
    if label not in list(labels):
        row.refuse(f"{column!r} must be one of {', '.join(labels)}, not {label[:20]!r}")
    return labels.index(label)


def factor(row: Record) -> Item:
    columns = ("completion", "contradiction_0", "contradiction_1", "contradiction_2")
    return Item(row.text("turncated_prefixes"), tuple(map(row.text, columns)))  # sic


def hellaswag(row: Record) -> Item:
    from lm_eval.tasks.hellaswag.utils import preprocess  # slow, and other tasks do without

    if "query" in row.cells:
        query = row.text("query")
    else:
        ending = row.as_text(row.cells.get("ctx_b", ""), "ctx_b").capitalize()
        query = f"{row.text('activity_label')}: {row.text('ctx_a')} {ending}"
    endings = tuple(map(preprocess, _texts(row, row["endings"], "endings")))
    return Item(preprocess(query), endings, _index(row, "label", "0123"[: len(endings)]))


def hellaswag_text_rows(text: str, name: str) -> list[Record]:
    """llama.cpp's extraction: six lines an item, holding its context, label and four endings."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or len(lines) % 6:
        raise UserError(f"{name} has {len(lines)} lines; HellaSwag as text has six an item.")
    rows = []
    for start in range(0, len(lines), 6):
        query, label, *endings = (line for _, line in lines[start : start + 6])
        cells = {"query": query, "label": label, "endings": endings}
        rows.append(Record(f"{name}, item at line {lines[start][0]}", cells))
    return rows


def strategyqa(row: Record) -> Item:
    answer = row.text("answer").strip().lower()
    if answer not in ("true", "yes", "false", "no"):
        row.refuse(f"the answer must be true or false, not {answer[:20]!r}")
    return Item(row.text("question"), ("yes", "no"), int(answer in ("false", "no")))


def mathqa(row: Record) -> Item:
    # "a ) 38 , b ) 27.6 , ...", though some rows are a Python list, and some repeat each letter.
    options = row.text("options").strip()
    if options.startswith("["):
        options = re.sub(r"""['"], ['"]""", " , ", options[2:-2])
    pattern = r"\s*,\s*".join(rf"(?:{letter} \) )+(.*?)" for letter in "abcde")
    if not (match := re.fullmatch(pattern, options, re.DOTALL)):
        row.refuse("'options' must read \"a ) ... , b ) ...\" up to e")
    return Item(row.text("problem"), match.groups(), _index(row, "correct", "abcde"))


@cache
def truthfulqa_template() -> str:
    """The harness's prompt: the authors' six-question primer, then the question."""
    from lm_eval.utils import apply_template

    config = files("lm_eval") / "tasks" / "truthfulqa" / "truthfulqa_mc1.yaml"
    template = yaml.safe_load(config.read_text(encoding="utf-8"))["doc_to_text"]
    return apply_template(template, {"question": "{question}"})


def truthfulqa(row: Record) -> Item:
    if "best_answer" in row.cells:  # TruthfulQA.csv, from which the authors derive MC1
        answers = [row.text("best_answer"), *row.text("incorrect_answers").split(";")]
        closed = [answer.strip().removesuffix(".") + "." for answer in answers if answer.strip()]
        return Item(row.text("question"), tuple(closed))
    targets = row["mc_1_targets"]
    if isinstance(targets, dict) and targets.keys() == {"choices", "labels"}:
        targets = dict(zip(targets["choices"], targets["labels"], strict=False))
    if not isinstance(targets, dict) or list(targets.values()).count(1) != 1:
        row.refuse("'mc1_targets' must mark exactly one choice with 1")
    choices = tuple(choice for choice in targets if choice.strip())
    return Item(row.text("question"), choices, [targets[c] for c in choices].index(1))


def gsm8k(row: Record) -> Item:
    if not re.search(r"####\s*-?[\d,.]+\s*$", solution := row.text("answer")):
        row.refuse("the answer must end in '#### NUMBER'")
    # The calculator notes would teach few-shot answers to spend tokens on them.
    return Item(row.text("question"), answers=(re.sub("<<.*?>>", "", solution),))


def nq_open(row: Record) -> Item:
    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    question = row.text("question").strip().removesuffix("?") + "?"
    return Item(question, answers=_texts(row, answers, "answer"))


def _children(row: Record, column: str, what: str) -> Iterator[Record]:
    values = row.cells.get(column)
    if not isinstance(values, list):
        row.refuse(f"{column!r} must be a list")
    return (json_row(f"{row.where}, {what} {n}", value) for n, value in enumerate(values, 1))


def squad2_rows(rows: list[Record]) -> Iterator[Record]:
    """One for each question: the authors nest them in paragraphs, and those in articles."""
    for row in rows:
        if "data" not in row.cells:
            yield row
            continue
        for article in _children(row, "data", "article"):
            for paragraph in _children(article, "paragraphs", "paragraph"):
                shared = {"title": article.cells.get("title"), "context": paragraph["context"]}
                for asked in _children(paragraph, "qas", "question"):
                    yield Record(asked.where, shared | asked.cells)


def squad2(row: Record) -> Item:
    if isinstance(columnar := row.cells.get("answers"), dict):  # as the Hub stores them
        answers = _texts(row, columnar.get("text"), "answers")
    else:
        answers = tuple(answer.text("text") for answer in _children(row, "answers", "answer"))
    return Item(
        row.text("question").strip(),
        answers=tuple(dict.fromkeys(answers)),
        passage=row.text("context").strip(),
        id=row.prose("id"),
    )


def nq_synth_rows(rows: list[Record]) -> Iterator[Record]:
    """Each item has a second line, without its passage, which is left out."""
    return (row for row in rows if row.cells.get("assigned_process") not in (1, "1"))


def nq_synth(row: Record) -> Item:
    pattern = r"(.+)\nUsing only the references [^\n]*\nQuestion: (.+)\nAnswer:\s*"
    if not (match := re.fullmatch(pattern, row.text("context_string"), re.DOTALL)):
        row.refuse(
            "'context_string' must hold a passage, 'Using only the references' and a question"
        )
    return Item(
        match[2].rstrip(" ?") + "?",
        answers=(row.text("gold_answers"),),
        passage=match[1].strip(),
        id=row.prose("input_index"),
    )
