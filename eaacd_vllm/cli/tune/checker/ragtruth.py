"""RAGTruth (Niu et al., 2024): answers of six models, in which people marked unsupported spans."""

from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.cli.common.terminal import warn
from eaacd_vllm.cli.tables.rows import parse_rows
from eaacd_vllm.errors import UserError

_COMMIT = "1d52a81c9e28e79e252a1945d858eb8dfd975c23"
HOME = f"https://raw.githubusercontent.com/ParticleMedia/RAGTruth/{_COMMIT}/dataset"
QA, SUMMARY = "QA", "Summary"
_Row = TypeVar("_Row", bound=BaseModel)


class MarkedSpan(BaseModel):
    start: int
    end: int
    label_type: str = ""  # such as "Evident Conflict" or "Subtle Baseless Info"


class Response(BaseModel):
    source_id: str | int
    response: str
    labels: list[MarkedSpan]
    split: Literal["train", "test"] = "test"
    quality: str = "good"  # or it is a wrong refusal, or was cut off


class _Question(BaseModel):
    question: str
    passages: str


class _Source(BaseModel):
    source_id: str | int
    task_type: Literal["QA", "Summary", "Data2txt"]
    source_info: _Question | str | dict


class Source(NamedTuple):
    task: str
    text: str
    question: str
    responses: list[Response]

    @property
    def digest(self) -> str:
        """It names a source in any copy, whatever that copy's ids."""
        return digest("".join(filter(str.isalnum, self.text)))


def load(folder: Path | None) -> list[Source]:
    """The questions and summaries, in the order of their digests. No `folder` means a download."""
    responses = defaultdict(list)
    for response in _rows(Response, folder, "response.jsonl"):
        if response.quality == "good":
            responses[str(response.source_id)].append(response)
    sources = []
    for row in _rows(_Source, folder, "source_info.jsonl"):
        info, own = row.source_info, responses.pop(str(row.source_id), None)
        if own and row.task_type == QA and isinstance(info, _Question):
            sources.append(Source(QA, info.passages.strip(), info.question, own))
        elif own and row.task_type == SUMMARY and isinstance(info, str):
            sources.append(Source(SUMMARY, info.strip(), "", own))
        elif own and row.task_type in (QA, SUMMARY):
            raise UserError(
                f"The source_info of {row.source_id!r:.60} does not suit its task_type."
            )
    if responses:
        warn(f"{len(responses)} sources have answers but no row in source_info.jsonl: left out.")
    return sorted(sources, key=lambda source: source.digest)


def to_fit(sources: list[Source], limit: int) -> list[str]:
    """The digests of `limit` sources of each task: from the train split, if this copy has it."""
    pool = [each for each in sources if each.responses[0].split == "train"] or sources
    by_task = ([each.digest for each in pool if each.task == task] for task in (QA, SUMMARY))
    return [name for names in by_task for name in names[:limit]]


def unseen(sources: list[Source], fitted_on: list[str]) -> list[Source]:
    """The sources of the test split that a head may be measured on."""
    tests = (each for each in sources if each.responses[0].split == "test")
    return [each for each in tests if each.digest not in fitted_on]


def _rows(format_: type[_Row], folder: Path | None, name: str) -> list[_Row]:
    if folder is None:
        where, content = f"{HOME}/{name}", files.download(f"{HOME}/{name}", "RAGTruth")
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
