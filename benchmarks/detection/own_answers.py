"""How well a grounding fit flags Granite's own inventions, in its answers to a help desk.

python -m benchmarks.detection.own_answers --data DATA --journal RUN --output own.json

It fits as `eaacd tune --grounding` does, from that command's server and journal: with the
constructed sentences, and without. Every third article sets the help desk's threshold, and the
others are the test set. Sentences labelled as unclear are in no figure.
"""

import argparse
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.detection import support_answers
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Client, add_server_arguments
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.tune.grounding import command, fit, ragtruth
from eaacd_vllm.cli.tune.grounding.examples import Example
from eaacd_vllm.cli.tune.grounding.reading import Reading

LABELS = ("invented", "contradicts", "supported", "no claim")


def help_desk(reading: Reading) -> list[Example]:
    """Each one's `origin` is its label, and its `source` its article's place."""
    articles = support_answers.articles()

    def read(row: dict[str, Any]) -> list[Example]:
        messages = support_answers.chat(articles[row["article"]], row["question"])
        pairs = zip(reading.sentences(messages, row["answer"]), row["sentences"], strict=True)
        source = [*articles].index(row["article"])
        return [Example(each, source, label, 0, label == "invented") for each, (*_, label) in pairs]

    with ThreadPool(16) as pool:
        return [each for part in pool.map(read, support_answers.labelled()) for each in part]


def figures(found: list[Example], scores: NDArray, threshold: float | None) -> dict[str, Any]:
    """On the test articles. With no `threshold`, the others set one."""
    labels, sources = np.array([e.origin for e in found]), np.array([e.source for e in found])
    sound, test = np.isin(labels, LABELS[2:]), sources % 3 > 0
    if threshold is None:
        threshold = round(float(np.quantile(scores[sound & ~test], 1 - fit.FALSE_ALARMS)), 2)
    ranked = test & (sound | (labels == "invented"))
    auroc = stats.auroc(~sound[ranked], scores[ranked], groups=sources[ranked].tolist())
    row = {"AUROC": auroc and auroc.format(".3f"), "threshold": threshold}
    for name, among in ({label: labels == label for label in LABELS} | {"sound": sound}).items():
        rows = among & test
        flagged = stats.proportion((scores[rows] >= threshold).tolist(), sources[rows].tolist())
        row[f"% of {rows.sum()} {name}"] = flagged.percent
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("--data", type=Path, help="RAGTruth's folder (default: download)")
    parser.add_argument("--journal", type=Path, required=True, metavar="DIR")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    with Client(args.url, args.api_key) as client:
        reading = Reading(client, Journal(args.journal, client.origin))
        sources = ragtruth.load(args.data, command.DEFAULT_LIMIT)
        table, found = fit.Table.of(command.read(reading, sources, 16)), help_desk(reading)
    own, rows = fit.Table.of(found), []
    for name, used in (("as the command", table), ("RAGTruth alone", table[table.by_people])):
        fitted = fit.fit(used)
        for threshold in (fitted.threshold, None):
            rows.append({"fit": name} | figures(found, fitted.predict(own), threshold))
    rows.append({"fit": "share of new words"} | figures(found, own.text[:, 0], None))
    save(args.output, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
