"""Loads a task's items, from its public home or from --data, and draws the sample."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import requests

from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.data import cues, custom, public, tables
from eaacd_vllm.evaluation.data.item import Item
from eaacd_vllm.evaluation.data.tables import Record
from eaacd_vllm.evaluation.data.tasks import Hub, Task

PUBLISHED, NORMALISED = "as published", "normalised"


@dataclass(frozen=True)
class Dataset:
    task: Task
    variants: dict[str, list[Item]]  # the whole file as published, and normalised if it has cues
    cues: list[cues.Cue]
    shots: list[int]  # indexes of the examples in every prompt, which are never asked
    sample: list[int]  # indexes of the items to ask, in random order

    @property
    def items(self) -> list[Item]:
        return self.variants[PUBLISHED]

    @property
    def multiple_choice(self) -> bool:
        return bool(self.items[0].choices)

    def prompt(self, item: Item) -> str:
        """Laid out as lm-evaluation-harness does. Every item follows the same examples, so that
        the prefix cache holds them."""
        examples = (self.items[index] for index in self.shots)
        solved = [self.task.ask(shot) + self.task.delimiter + shot.solution for shot in examples]
        return "\n\n".join([*solved, self.task.ask(item)])

    def in_variant(self, variant: str) -> "Dataset":
        return replace(self, variants={PUBLISHED: self.variants[variant]})

    def fair(self, sample: list[int]) -> "Dataset":
        """These items only, in the variant that has no cues."""
        return replace(self.in_variant(list(self.variants)[-1]), sample=sample)


def load(task: Task, data: Path | None, limit: int | None = None, seed: int = 0) -> Dataset:
    rows = _download(task) if data is None else _read(task, data)
    if not task.template:
        task = replace(task, template=public.truthfulqa_template())
    if task.corpus == "custom":
        items = custom.parse(rows)
        task = replace(task, metric="acc_norm" if items[0].choices else "acc")
    else:
        items = list(map(getattr(public, task.corpus), rows))
    if len(items) <= task.shots:
        raise UserError(
            f"{task.name} has {len(items)} items, and {task.shots} would be examples in the "
            "prompt: lower --shots."
        )
    normalised, found = cues.normalise(items)
    variants = {PUBLISHED: items} | ({NORMALISED: normalised} if found else {})
    # One shuffle whatever the limit, so a larger sample contains a smaller one and reuses its work.
    order = random.Random(seed).sample(range(len(items)), len(items))
    asked = len(items) - task.shots
    return Dataset(task, variants, found, order[asked:], order[:asked][:limit])


def _parse(task: Task, text: str, name: str) -> list[Record]:
    if task.corpus == "hellaswag" and not text.lstrip().startswith(("{", "[")):
        return public.hellaswag_text_rows(text, name)
    keys = custom.QUESTION if task.corpus == "custom" else (task.key_column,)
    return tables.parse_rows(text, name, keys)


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
    return [row for path in paths for row in _parse(task, tables.read_text(path), str(path))]


def _download(task: Task) -> list[Record]:
    if not task.home:
        raise UserError("Give the file of your questions with --data, or name a --task.")
    try:
        if isinstance(task.home, Hub):
            return _hub_rows(task.home)
        responses = [requests.get(url, timeout=60) for url in task.home]
        for response in responses:
            response.raise_for_status()
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot download {task.name} ({cause}): give a copy of it with --data."
        ) from None
    return [
        row
        for response in responses
        for row in _parse(task, tables.decode(response.content, response.url), response.url)
    ]


def _hub_rows(home: Hub) -> list[Record]:
    from datasets import load_dataset  # slow to import

    records = load_dataset(home.path, home.config, split=home.split)
    return [tables.json_row(f"{home.path}, item {n}", row) for n, row in enumerate(records, 1)]
