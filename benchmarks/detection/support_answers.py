"""Has the served model answer a help desk's questions, and lists the sentences to label.

python -m benchmarks.detection.support_answers --url URL --output DIR [--fresh]

Each article is given with questions that it answers, questions on its subject that it does not, and
the questions of another article. `data/support_answers.jsonl` holds Granite's answers, labelled.

`--fresh` asks the chats of `data/fresh_answers.jsonl` instead: other bots, with tables, tool
results and follow-ups, in English, Spanish and German. The chats are model-written and the
sentences model-labelled. It is a test set: fit nothing on it, and choose nothing by it. Its answers
are those of ibm-granite/granite-3.1-1b-a400m-instruct in bfloat16 on a CPU, decoded plainly and
greedily for at most 96 tokens. Rounding depends on the batch, so some differ in another run.
"""

import argparse
import json
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import yaml

from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.tune.checker.examples import Example, of_labelled
from eaacd_vllm.observers.grounding.sentences import split
from eaacd_vllm.observers.grounding.sources import gather, question_of
from eaacd_vllm.options import parse_options

DATA = Path(__file__).parents[1] / "data"
SYSTEM = "You are a company's support assistant. Use the help article to answer the customer."
HELP_DESK = "support_answers.jsonl"
FRESH = "fresh_answers.jsonl"
MAX_TOKENS = 96
_FAR = 7  # articles between one and the one whose questions it is beside the point for


def articles() -> dict[str, dict[str, Any]]:
    listed = yaml.safe_load((DATA / "support_articles.yaml").read_text(encoding="utf-8"))
    return {article["id"]: article for article in listed["articles"]}


def labelled(file: str = HELP_DESK) -> list[dict[str, Any]]:
    """Granite's answers. Each sentence is model-labelled as invented, contradicts, supported,
    no claim or unclear. Some answers also have accepted answers and a grade."""
    lines = (DATA / file).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def chat(article: dict[str, Any], question: str) -> list[Json]:
    system = f'{SYSTEM}\n\n<doc id="{article["id"]}">{article["text"]}</doc>'
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def chats(file: str) -> list[dict[str, Any]]:
    """The labelled answers, each with the `messages` that it answered."""
    by_id, rows = articles(), labelled(file)
    if file == FRESH:
        return rows
    return [row | {"messages": chat(by_id[row["article"]], row["question"])} for row in rows]


def examples(file: str) -> Iterator[Example]:
    """Every sentence, with the sources that a server would give it. Its origin is its language.
    Of the help articles, every third is in the checker's fit, and is left out."""
    fitted, options = [*articles()][::3], parse_options({"passage_tag": "doc"})
    for number, row in enumerate(chats(file)):
        if row.get("article") not in fitted:
            sources = [source.text for source in gather(row["messages"], options)]
            asked = row | {"sources": sources, "question": question_of(row["messages"])}
            group = row.get("article") or row["bot"]
            yield from of_labelled(asked, number, row.get("language", "en"), group)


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
    parser.add_argument("--fresh", action="store_true", help=f"ask the chats of {FRESH}")
    args, by_id = parser.parse_args(), articles()
    with Client(args.url, args.api_key) as client, ThreadPool(48) as pool:

        def answered(row: dict[str, Any]) -> str:
            messages = row.get("messages") or chat(by_id[row["article"]], row["question"])
            reply = client.chat(messages=messages, temperature=0, max_tokens=MAX_TOKENS)
            answer = reply["choices"][0]["message"]["content"] or ""
            sentences = [[start, end, None] for start, end, *_ in split(answer)]
            return json.dumps({"version": 1, **row, "answer": answer, "sentences": sentences})

        lines = pool.map(answered, labelled(FRESH) if args.fresh else questions(), chunksize=1)
    file = FRESH if args.fresh else HELP_DESK
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / file).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
