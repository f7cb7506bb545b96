"""What the checker costs: CPU time a sentence, sentences a second, and growth with its inputs.

python -m benchmarks.speed.checker [--random-weights] --output results/checker_speed.json

The sentences are Granite's answers from the help articles. A long source is those articles over and
over, and fills the model's evidence. `--random-weights` downloads nothing: it builds a model of the
shipped one's shape, whose tokenizer gives a token for each word or mark.
"""

import argparse
import random
import tempfile
import time
import tracemalloc
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    DebertaV2Config,
    DebertaV2ForSequenceClassification,
    PreTrainedTokenizerFast,
)

from benchmarks.detection import support_answers
from benchmarks.harness import ON_GPU, print_table, save, verdict
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, CheckerProcess, Claim
from eaacd_vllm.observers.grounding.checker.evidence import Index
from eaacd_vllm.observers.grounding.checker.judging import EVIDENCE_TOKENS

DEVICE = "cuda" if ON_GPU else "cpu"
MOST_SECONDS = 0.25  # of one core, for a sentence
Items = list[tuple[tuple[str, ...], Claim]]


def on_random_weights(file: CheckerFile, folder: str) -> CheckerFile:
    """It finds every claim entailed, so citations take their second reading."""
    shape: dict[str, Any] = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
    shape |= {"intermediate_size": 3072, "vocab_size": 128_100, "position_buckets": 256}
    shape |= {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
    labels = dict(enumerate(("entailment", "neutral", "contradiction")))
    model = DebertaV2ForSequenceClassification(DebertaV2Config(**shape, id2label=labels))
    model.classifier.bias.data[0] = 8
    model.half().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({"[CLS]": 0, "[SEP]": 1, "[UNK]": 2}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return file.model_copy(update={"model": folder, "revision": None})


def long_source(checker: Checker, tokens: int) -> str:
    text = "\n\n".join(article["text"] for article in support_answers.articles().values()) + "\n\n"
    return text * round(tokens / checker.model.count(text))


def seconds_a_sentence(checker: Checker, items: Items) -> dict[str, Any]:
    checker.judge(items[:2])
    row: dict[str, Any] = {"dtype": checker.model.dtype}
    long = (long_source(checker, 2000),)
    for name, each in (("an article", items), ("a long source", [(long, c) for _, c in items])):
        start = time.process_time()
        checker.judge(each)
        row[name] = seconds = (time.process_time() - start) / len(each)
        row[f"{name}, at most {MOST_SECONDS}"] = verdict(seconds, MOST_SECONDS)
    return row


def sentences_a_second(file: CheckerFile, items: Items) -> float:
    """Through the child process, with its queue never empty."""
    with closing(CheckerProcess(file, DEVICE)) as process:
        process.wait_until_ready()
        for sent in (items[:2], items):
            start = time.perf_counter()
            done, _ = wait([process.open(sources).judge(claim) for sources, claim in sent])
        return len([future.result() for future in done]) / (time.perf_counter() - start)


def growth(checker: Checker, claims: list[Claim], source: str) -> dict[str, float]:
    """The model's own time does not depend on the sources' length, so it is left out."""
    start = time.process_time()
    index = Index([source])
    built = time.process_time()
    for claim in claims:
        index.find(claim, EVIDENCE_TOKENS, checker.model.count)
    searched = time.process_time()
    tracemalloc.start()
    Index([source])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "tokens": checker.model.count(source),
        "index, ms": 1000 * (built - start),
        "index, peak MiB": peak / 2**20,
        "search, ms a sentence": 1000 * (searched - built) / len(claims),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--sentences", type=int, default=1000 if ON_GPU else 50)
    parser.add_argument("--output", type=Path, required=True)
    args, file = parser.parse_args(), CheckerFile.load(None)
    torch.set_num_threads(1)
    labelled = list(support_answers.examples(support_answers.HELP_DESK))
    examples = random.Random(0).choices(labelled, k=args.sentences)
    items = [(example.sources, example.claim) for example in examples]
    with tempfile.TemporaryDirectory() as folder:
        file = on_random_weights(file, folder) if args.random_weights else file
        sustained, checker = sentences_a_second(file, items), Checker(file, DEVICE)
        costs = [] if ON_GPU else [seconds_a_sentence(checker, items)]
        if checker.model.dtype != "float32":
            costs.append(seconds_a_sentence(Checker(file, dtype="float32"), items))
    claims, sizes = [claim for _, claim in items], []
    for tokens in (10_000, 100_000):
        prose = long_source(checker, tokens)
        unbroken = prose.translate(dict.fromkeys(map(ord, ".\n"), " "))
        for name, source in (("prose", prose), ("no full stop", unbroken)):
            sizes.append({"source": name} | growth(checker, claims, source))
    results = {"sentences_a_second": sustained, "cpu_seconds": costs, "growth": sizes}
    save(args.output, random_weights=args.random_weights, **results)
    print(f"The checker sustains {sustained:,.1f} sentences a second on {DEVICE}.\n")
    print_table(costs)
    print_table(sizes)


if __name__ == "__main__":
    main()
