"""Has the served model answer a help desk's questions, and lists the sentences to label.

python -m benchmarks.detection.support_answers --url URL --output DIR

Each article is given with questions that it answers, questions on its subject that it does not, and
the questions of another article. `data/support_answers.jsonl` holds Granite's answers, labelled.
"""

import argparse
import json
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import yaml

from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.tune.grounding.reading import Reading
from eaacd_vllm.observers.grounding.sentences import split

DATA = Path(__file__).parents[1] / "data"
SYSTEM = "You are a company's support assistant. Use the help article to answer the customer."
MAX_TOKENS = 96
_FAR = 7  # articles between one and the one whose questions it is beside the point for


def articles() -> dict[str, dict[str, Any]]:
    listed = yaml.safe_load((DATA / "support_articles.yaml").read_text(encoding="utf-8"))
    return {article["id"]: article for article in listed["articles"]}


def labelled() -> list[dict[str, Any]]:
    """Granite's answers. Each sentence is model-labelled as invented, contradicts, supported,
    no claim or unclear. Some answers also have accepted answers and a grade."""
    lines = (DATA / "support_answers.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def chat(article: dict[str, Any], question: str) -> list[Json]:
    system = f'{SYSTEM}\n\n<doc id="{article["id"]}">{article["text"]}</doc>'
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def questions() -> Iterator[dict[str, str]]:
    listed = [*articles().values()]
    for place, article in enumerate(listed):
        other = listed[place - _FAR]
        kinds = {
            "holds the answer": article["answered"],
            "lacks it": article["unanswered"],
            "beside the point": [other["answered"][0], other["unanswered"][0]],
        }
        for kind, asked in kinds.items():
            yield from ({"article": article["id"], "kind": kind, "question": q} for q in asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("--output", type=Path, required=True)
    args, by_id = parser.parse_args(), articles()
    with Client(args.url, args.api_key) as client, ThreadPool(48) as pool:
        reading = Reading(client, Journal(args.output, client.origin))

        def answered(row: dict[str, str]) -> str:
            answer = reading.answer(chat(by_id[row["article"]], row["question"]), MAX_TOKENS)
            sentences = [[start, end, None] for start, end, *_ in split(answer)]
            return json.dumps({"version": 1, **row, "answer": answer, "sentences": sentences})

        lines = pool.map(answered, questions(), chunksize=1)
    (args.output / "support_answers.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
