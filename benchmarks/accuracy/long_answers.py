"""Whether a method harms long answers about a passage, beside plain. It resumes if interrupted.

python -m benchmarks.accuracy.long_answers --output results/long --methods cad
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy.loops import MAX_TOKENS, loops
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.common.journal import Journal, key_of
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.contenders import Contender, parse_methods

REQUESTS = {
    "summary": "Summarise the passage in a short paragraph.",
    "chat": "{question} Explain briefly, from the passage.",
    "JSON": 'Reply with only a JSON object with the keys "title" (a string) and "facts" (a list '
    "of two short strings from the passage).",
    "tool call": "Call save_note with a title and one fact from the passage.",
}
NOTE = {"title": {"type": "string"}, "fact": {"type": "string"}}
SAVE_NOTE = {
    "name": "save_note",
    "description": "Save a note.",
    "parameters": {"type": "object", "properties": NOTE, "required": list(NOTE)},
}
SYSTEM = "You are a helpful AI assistant."
# Granite's own words, which its template uses only where there is no system prompt.
TOOL_SYSTEM = (
    "You are a helpful AI assistant with access to the following tools. When a tool is required "
    "to answer the user's query, respond with <|tool_call|> followed by a JSON list of tools used."
)


def request(kind: str, item: Item, method: Contender) -> Json:
    """No grammar holds the JSON together, so that the method is free to break it."""
    text = f"Passage: {item.passage}\n\n{REQUESTS[kind].replace('{question}', item.question)}"
    system = TOOL_SYSTEM if kind == "tool call" else SYSTEM
    body = {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": text}],
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "return_token_ids": True,
        "vllm_xargs": method.xargs | ({"passage": item.passage} if method.needs_passage else {}),
    }
    if kind == "tool call":  # "none" leaves the tools in the prompt, and sets no grammar
        body |= {"tools": [{"type": "function", "function": SAVE_NOTE}], "tool_choice": "none"}
    return body


def is_well_formed(kind: str, text: str) -> bool:
    for wrapper in ("<|tool_call|>", "<tool_call>", "```json", "```"):
        text = text.replace(wrapper, "")
    try:
        value = json.loads(text)
    except ValueError:
        return False
    match kind, value:
        case "JSON", {"title": str(), "facts": [_, *_]}:
            return True
        case "tool call", [{"name": "save_note", "arguments": {"title": str(), "fact": str()}}, *_]:
            return True
    return False


def row(kind: str, method: Contender, replies: list[Json]) -> Json:
    broken = sum(not is_well_formed(kind, reply["text"]) for reply in replies)
    return {
        "request": kind,
        "method": method.label,
        "answers": len(replies),
        "looped": sum(loops(reply["tokens"]) for reply in replies),
        f"no stop in {MAX_TOKENS} tokens": sum(reply["cut"] for reply in replies),
        "malformed": broken if kind in ("JSON", "tool call") else None,
        "mean tokens": fmean(len(reply["tokens"]) for reply in replies),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--data", type=Path, help="SQuAD 2.0, as for eaacd eval")
    parser.add_argument("--methods", nargs="+", default=["cad"])
    parser.add_argument("--passages", type=int, default=10)
    parser.add_argument("--concurrency", type=int, default=96)
    args = parser.parse_args()
    data, methods = dataset.load(TASKS["squad2"], args.data), parse_methods(args.methods)
    answerable = (data.items[index] for index in data.sample if data.items[index].answerable)
    items = list({item.passage: item for item in answerable}.values())[: args.passages]
    client = Client(args.url, args.api_key)
    journal = Journal(args.output, client.origin)

    def ask(kind: str, method: Contender, item: Item) -> Json:
        body = {"model": client.info.name} | request(kind, item, method)
        key = key_of(method.identity(client), body)
        if not journal[key]:
            (choice,) = client.request("POST", "/v1/chat/completions", body)["choices"]
            cut = choice["finish_reason"] == "length"
            journal.add(key, tokens=choice["token_ids"], logprobs=[], cut=cut)
        reply = journal[key][0]
        # From the tokens, since a server's tool parser takes a call out of the text.
        said = {"tokens": reply["tokens"] if reply["cut"] else reply["tokens"][:-1]}
        return reply | {"text": client.request("POST", "/detokenize", said)["prompt"]}

    cases = list(product(REQUESTS, methods))
    with ThreadPoolExecutor(args.concurrency) as pool:
        by_item = [[pool.submit(ask, *case, item) for case in cases] for item in items]
    replies = [[future.result() for future in own] for own in zip(*by_item, strict=True)]
    rows = [row(*case, own) for case, own in zip(cases, replies, strict=True)]
    texts = [[reply["text"] for reply in own] for own in replies]
    save(args.output / "results.json", model=client.info.model, rows=rows, texts=texts)
    print_table(rows)


if __name__ == "__main__":
    main()
