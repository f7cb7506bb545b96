"""Loads a task's items, from its public home or from --data, and draws the sample."""

import difflib
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.terminal import Warn, warn
from eaacd_vllm.cli.eval.data import cues, custom, public, repeats
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import Hub, Task
from eaacd_vllm.cli.tables import formats
from eaacd_vllm.cli.tables.columns import SYNONYMS, Columns
from eaacd_vllm.cli.tables.rows import NoHeader, Record, json_row, parse_rows
from eaacd_vllm.cli.tables.template import placeholders
from eaacd_vllm.errors import UserError

PUBLISHED, NORMALISED = "as published", "normalised"
_ONE_ROW_AN_ITEM = {"squad2": public.squad2_rows, "nq_synth": public.nq_synth_rows}


@dataclass(frozen=True)
class Dataset:
    task: Task
    variants: dict[str, list[Item]]  # the whole file as published, and normalised if it has cues
    cues: list[cues.Cue]
    shots: list[int]  # indexes of the examples in every prompt, which are never asked
    sample: list[int]  # indexes of the items to ask, in random order
    borrowed: int = 0  # how many of the last items are examples from another file

    @property
    def items(self) -> list[Item]:
        return self.variants[PUBLISHED]

    @property
    def n_in_file(self) -> int:
        return len(self.items) - self.borrowed

    @property
    def multiple_choice(self) -> bool:
        return bool(self.items[0].choices)

    @property
    def has_passages(self) -> bool:
        return any(self.items[index].passage for index in self.sample)

    @cached_property
    def groups(self) -> list[int]:
        """For each of `sample`: equal where items share a question or a passage."""
        return repeats.groups(self.items, self.sample)

    def prompt(self, item: Item) -> str:
        """Laid out as lm-evaluation-harness does. Every item follows the same examples, so that
        the prefix cache holds them."""
        examples = (self.items[index] for index in self.shots)
        solved = [self.task.ask(shot) + self.task.delimiter + shot.solution for shot in examples]
        return "\n\n".join([*solved, self.task.ask(item)])

    @property
    def n_asked(self) -> int:
        return len(set(self.sample))

    @cached_property
    def draws(self) -> list[int]:
        """For each of `sample`: how often its item came before."""
        counters: dict[int, Iterator[int]] = defaultdict(itertools.count)
        return [next(counters[index]) for index in self.sample]

    def repeated(self, times: int) -> "Dataset":
        """Each item is asked this often. Its replies then form a group, as repeats do."""
        return replace(self, sample=[index for index in self.sample for _ in range(times)])

    def in_variant(self, variant: str) -> "Dataset":
        return replace(self, variants={PUBLISHED: self.variants[variant]})

    def fair(self, sample: list[int]) -> "Dataset":
        """These items only, in the variant that has no cues."""
        return replace(self.in_variant(list(self.variants)[-1]), sample=sample)


def load(
    task: Task, data: Path | None, limit: int | None = None, seed: int = 0, warn: Warn = warn
) -> Dataset:
    rows = _download(task) if data is None else _read(task, data)
    if not task.template:
        task = replace(task, template=public.truthfulqa_template())
    if task.corpus == "custom":
        rows = custom.in_plain_columns(rows, task, warn)
        items = custom.parse(rows, task, warn)
        task = replace(task, metric="acc_norm" if items[0].choices else "acc")
    else:
        rows = list(_ONE_ROW_AN_ITEM.get(task.corpus, iter)(rows))
        items = list(map(getattr(public, task.corpus), rows))
    if not items:
        raise UserError(f"{data or task.name} holds no questions.")
    if task.passage_template and any(item.passage for item in items):
        task = replace(task, template=task.passage_template)
    items = _with_cells(task, rows, items, warn)

    first: dict[Item, int] = {}
    originals = [first.setdefault(item, index) for index, item in enumerate(items)]
    if len(first) < len(items):
        repeat = next(index for index, original in enumerate(originals) if index != original)
        warn(
            f"{len(items) - len(first)} of {len(items)} rows repeat an earlier one and are left "
            f"out, the first at {rows[repeat].where}."
        )
    # One shuffle whatever the limit, so a larger sample contains a smaller one and reuses its work.
    shuffled = random.Random(seed).sample(originals, len(items))
    shots = list(dict.fromkeys(reversed(shuffled)))[: task.shots][::-1]
    sample = [index for index in dict.fromkeys(shuffled) if index not in shots]
    if not sample:
        raise UserError(
            f"{task.name} has {len(first)} items, and {task.shots} would be examples in the "
            "prompt: lower --shots."
        )
    normalised, found = cues.normalise(items)
    variants = {PUBLISHED: items} | ({NORMALISED: normalised} if found else {})
    return Dataset(task, variants, found, shots, sample[:limit])


def _with_cells(task: Task, rows: list[Record], items: list[Item], warn: Warn) -> list[Item]:
    """The items with what the template takes from their rows, and no passage that it omits."""
    wanted = placeholders(task.template)
    if wanted.keys() == {"question"} and not any(item.passage for item in items):
        return items
    columns = {column for row in rows for column in row.cells}
    known = Columns(task.columns).preferring_filled(rows)
    roles = {role: known.candidates(role, columns)[:1] for role in SYNONYMS}
    used = {role for role, found in roles.items() if wanted.keys() & {role, *found}}
    if "question" not in used:
        raise UserError("--template must contain {question}.")
    passages = any(item.passage for item in items)
    if passages and "passage" not in used:
        warn("the passages are not sent, because --template has no {passage}.")
        items = [replace(item, passage="") for item in items]
    sources = {name: name for name in columns} | {
        r: found[0] for r, found in roles.items() if found
    }
    if "answer" in used and "answer" in sources:
        warn("--template puts the answer into the prompt.")
    for name, written in wanted.items():
        if name not in (*sources, "question") and not (name == "passage" and passages):
            if meant := difflib.get_close_matches(name, sources, n=1, cutoff=0.8):
                raise UserError(f"{written} in --template names no column: is it {{{meant[0]}}}?")
            warn(f"{written} in --template names no column, so it is sent as it is.")
    names = [name for name in wanted if name in sources and name != "question"]
    if names == ["passage"] and all(item.passage for item in items):
        return items
    return [
        replace(item, cells=tuple((name, row.prose(sources[name])) for name in names))
        for row, item in zip(rows, items, strict=True)
    ]


def _parse(task: Task, content: str, name: str) -> list[Record]:
    if task.corpus == "hellaswag" and not content.lstrip().startswith(("{", "[")):
        return public.hellaswag_text_rows(content, name)
    return parse_rows(content, name, (task.key_column,))


def files_in(folder: Path, task: Task) -> list[Path]:
    folder = folder / task.corpus if (folder / task.corpus).is_dir() else folder
    return [path for pattern in task.files for path in sorted(folder.glob(pattern))[:1]]


def _read(task: Task, data: Path) -> list[Record]:
    paths = [data]
    if data.is_dir():
        if not task.files:
            raise UserError(f"{data} is a folder: give --data the file of your questions.")
        if not (paths := files_in(data, task)):
            raise UserError(f"{data} has no {' or '.join(task.files)} for {task.name}.")
    return [row for path in paths for row in _rows_of(task, path)]


def _rows_of(task: Task, path: Path) -> list[Record]:
    if task.corpus != "custom":
        if formats.is_text(path):
            return _parse(task, files.read_text(path, task.encoding), str(path))
        return formats.read_rows(path, (task.key_column,), task.encoding)
    columns = Columns(task.columns)
    try:
        return formats.read_rows(path, columns.names("question"), task.encoding)
    except NoHeader as error:
        raise columns.refusal(str(error), error.headers) from None


def _download(task: Task) -> list[Record]:
    if not (home := task.home):
        raise UserError("Give the file of your questions with --data, or name a --task.")
    if not isinstance(home, Hub):
        return [row for url in home for row in _parse(task, files.download(url, task.name), url)]
    from datasets import load_dataset  # slow to import

    with files.downloading(task.name):
        records = load_dataset(home.path, home.config, split=home.split)
    return [json_row(f"{home.path}, item {n}", row) for n, row in enumerate(records, 1)]
