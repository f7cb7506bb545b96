"""What long passages cost the API process under `grounding`, and how long other streams wait.

python -m benchmarks.speed.long_passages --text ARTICLES.txt --output results/long_passages.json

A tiny random model with Granite's tokenizer stands in for the model, so that the figures are those
of our own text handling. Its window of attention is short, which lets a CPU read 100,000 tokens.
"""

import argparse
import json
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.harness import print_table, save
from benchmarks.speed import chat
from eaacd_vllm.observers.grounding.citations import CitationIndex
from eaacd_vllm.observers.grounding.sentences import split
from eaacd_vllm.observers.grounding.words import sentence_terms
from tests.support.checkpoints import build_checkpoint
from tests.support.grounding import grounding_file
from tests.support.server import Server, serve

SIZES = (10_000, 100_000)  # tokens of passages


def matching(passage: str) -> dict[str, float]:
    """In this process."""
    start = time.process_time()
    index = CitationIndex([passage])
    built = time.process_time()
    sentences = [passage[a:b] for a, b, *_ in split(passage[:20_000])]
    for sentence in sentences:
        index.cite(sentence_terms(sentence))
    cited = time.process_time()
    tracemalloc.start()
    index = CitationIndex([passage])
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "index, ms": 1000 * (built - start),
        "index, MiB": size / 2**20,
        "a sentence, ms": 1000 * (cited - built) / len(sentences),
    }


def longest_pause(server: Server, passage: str, mode: str) -> float:
    """Of the server's event loop, in ms, while it serves one request. Every stream shares it."""
    body = {"prompt": f"<doc>{passage}</doc> Well?", "max_tokens": 8, "ignore_eos": True}
    body["vllm_xargs"] = {"grounding": mode, "passage_tag": "doc"}
    asking = threading.Thread(
        target=lambda: server.post("/v1/completions", **body).raise_for_status()
    )
    asking.start()
    longest = 0.0
    while asking.is_alive():
        start = time.perf_counter()
        server.http.get("/version")
        longest = max(longest, time.perf_counter() - start)
        time.sleep(0.005)
    return 1000 * longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="prose of 100,000 tokens or more")
    parser.add_argument("--output", type=Path, required=True)
    args, tokenizer = parser.parse_args(), AutoTokenizer.from_pretrained(chat.GRANITE)
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8"))
    if len(tokens) < max(SIZES):
        parser.error(f"--text has only {len(tokens):,} tokens")
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        shape = {"vocab_size": len(tokenizer), "max_position_embeddings": max(SIZES) + 2000}
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}
        model = build_checkpoint("gemma", Path(folder, "model"), **shape, **layers)
        tokenizer.save_pretrained(model)
        config = json.dumps({"grounding_model": grounding_file(Path(folder), model)})
        flags = "--decoding", "plain", "--decoding-config", config, "--max-num-batched-tokens", 512
        with serve(model, *flags) as server:
            longest_pause(server, "Warm up.", "report")
            for size in SIZES:
                passage = tokenizer.decode(tokens[:size])
                pauses = {
                    f"pause, {mode}, ms": min(
                        longest_pause(server, passage, mode) for _ in range(3)
                    )
                    for mode in ("off", "report")
                }
                rows.append({"tokens": size, **matching(passage), **pauses})
    save(args.output, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
