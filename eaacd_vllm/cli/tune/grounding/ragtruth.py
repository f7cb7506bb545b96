"""RAGTruth (Niu et al., 2024): answers of six models, in which people marked unsupported spans."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import requests
from pydantic import BaseModel, ValidationError

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.terminal import Warn, warn
from eaacd_vllm.cli.tables.rows import parse_rows
from eaacd_vllm.errors import UserError

HOME = "https://raw.githubusercontent.com/ParticleMedia/RAGTruth/main/dataset"
QA, SUMMARY = "QA", "Summary"
_SUMMARISE = "Summarise the document."
_Row = TypeVar("_Row", bound=BaseModel)


class Grade(BaseModel):
    start: int
    end: int
    label_type: str = ""  # such as "Evident Conflict" or "Subtle Baseless Info"


class Response(BaseModel):
    source_id: str | int
    response: str
    labels: list[Grade]


class _Question(BaseModel):
    question: str
    passages: str


class _Source(BaseModel):
    source_id: str | int
    task_type: Literal["QA", "Summary", "Data2txt"]
    source_info: _Question | str | dict


class Source(NamedTuple):
    task: str
    passages: str
    question: str
    responses: list[Response]


def load(folder: Path | None, limit: int, seed: int = 0, warn: Warn = warn) -> list[Source]:
    """Up to `limit` questions and as many summaries, shuffled. No `folder` means a download."""
    responses = defaultdict(list)
    for response in _rows(Response, folder, "response.jsonl", warn):
        responses[str(response.source_id)].append(response)
    sources = []
    for row in _rows(_Source, folder, "source_info.jsonl", warn):
        info, own = row.source_info, responses.pop(str(row.source_id), None)
        if own and row.task_type == QA and isinstance(info, _Question):
            sources.append(Source(QA, info.passages.strip(), info.question, own))
        elif own and row.task_type == SUMMARY and isinstance(info, str):
            sources.append(Source(SUMMARY, info.strip(), _SUMMARISE, own))
        elif own and row.task_type in (QA, SUMMARY):
            raise UserError(
                f"The source_info of {row.source_id!r:.60} does not suit its task_type."
            )
    if responses:
        warn(f"{len(responses)} sources have answers but no row in source_info.jsonl: left out.")
    random.Random(seed).shuffle(sources)
    places: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [source for source in sources if next(places[source.task]) < limit]


def _rows(format_: type[_Row], folder: Path | None, name: str, warn: Warn) -> list[_Row]:
    if folder is None:
        where, content = f"{HOME}/{name}", _download(f"{HOME}/{name}")
    elif folder.is_dir():
        path = (folder / "ragtruth" if (folder / "ragtruth").is_dir() else folder) / name
        where, content = str(path), files.read_text(path, advice="Save it as UTF-8.")
    else:
        raise UserError(f"--data is the folder of RAGTruth's two files; {folder} is no folder.")
    rows = []
    for row in parse_rows(content, where, ("source_id",)):
        try:
            rows.append(format_.model_validate(row.cells))
        except ValidationError as error:
            first = error.errors()[0]
            row.refuse(f"not in RAGTruth's format ({first['loc'][0]}: {first['msg']})")
    return rows


def _download(url: str) -> str:
    try:
        response = requests.get(url, timeout=60)
        response.raise_for_status()
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"Cannot download RAGTruth ({cause}): give a copy with --data.") from None
    return response.content.decode()
