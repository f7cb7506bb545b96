"""`eaacd tune --grounding`: fits the probe that flags unsupported sentences."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.progress import resumable_map
from eaacd_vllm.cli.common.terminal import printable, warn
from eaacd_vllm.cli.tune.grounding import examples, fit, ragtruth
from eaacd_vllm.cli.tune.grounding.examples import Example
from eaacd_vllm.cli.tune.grounding.measures import by_answer, measures
from eaacd_vllm.cli.tune.grounding.reading import Reading
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.probe import GroundingModel

DEFAULT_LIMIT = 150  # sources of each task; more hardly help
RESULTS_VERSION = 1
_FEWEST_SOURCES = 2 * fit.FOLDS


def tune(client: Client, args: argparse.Namespace, folder: Path) -> None:
    info = client.info
    if not info.risk_layers:
        raise UserError(
            "The probe needs hidden states: list a few layers from the middle of the model in the "
            """server's --decoding-config, as in '{"risk_layers": [12, 16, 20]}' for 24 layers."""
        )
    if not info.fingerprint:
        raise UserError(f"The server cannot read the weights of {info.model} to identify them.")
    sources = ragtruth.load(args.data, args.limit or DEFAULT_LIMIT, args.seed)
    if len(sources) < _FEWEST_SOURCES:
        raise UserError(f"A fit needs at least {_FEWEST_SOURCES} sources, not {len(sources)}.")

    found = read(Reading(client, Journal(folder, client.origin)), sources, args.concurrency)
    print(f"Fitting on {len(found):,} sentences.", file=sys.stderr)
    table = fit.Table.of(found)
    results, fitted = _measure(found, table), fit.fit(table)
    content = {key: value for key, value in vars(fitted).items() if key != "note"}
    model = GroundingModel(version=1, model=info.model, fingerprint=info.fingerprint, **content)
    results = {"version": RESULTS_VERSION, "model": info.model, "dtype": info.dtype} | results
    files.write(folder / "results.json", json.dumps(results) + "\n")
    files.write(args.output, model.model_dump_json() + "\n")
    config = shlex.quote(json.dumps({"grounding_model": str(args.output)}))
    print(f"\n{fitted.note}")
    print(printable(f"Wrote {args.output}; serve it with --decoding-config {config}"))
    print("Its threshold suits RAGTruth; `eaacd audit` finds one for your own traffic.")


def read(reading: Reading, sources: list[ragtruth.Source], concurrency: int) -> list[Example]:
    """The labelled sentences of every source that fits the server's context."""
    parts = resumable_map(
        lambda n: examples.of_source(reading, sources[n], n),
        range(len(sources)),
        concurrency,
        "sources",
    )
    if too_long := parts.count(None):
        warn(f"{too_long} of {len(parts)} sources exceed the server's --max-model-len: left out.")
    if len(parts) - too_long < _FEWEST_SOURCES:
        raise UserError("Too few sources fit the server's context: raise its --max-model-len.")
    return [example for part in parts for example in part or ()]


def _measure(found: list[Example], table: fit.Table) -> dict[str, object]:
    scores, flagged = fit.cross_validate(table)
    tasks: dict[str, object] = {}
    for task in (ragtruth.QA, ragtruth.SUMMARY):
        if not (rows := np.flatnonzero([example.origin == task for example in found])).size:
            continue
        counts = {
            "sources": len(set(table.sources[rows])),
            "sentences": len(rows),
            "unsupported": int(table.unsupported[rows].sum()),
            "contradictions": sum(found[row].contradicts for row in rows),
        }
        print(f"\n{task}, on sources unseen in the fit, with 95% intervals")
        print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
        own = [found[row] for row in rows]
        figures = measures(own, scores[rows], flagged[rows])
        for heading, estimate in figures.items():
            print(f"  {heading:38}{estimate.format('.3f') if estimate else 'n/a'}")
        _, worst, unsupported = by_answer(own, scores[rows])
        tasks[task] = {
            **counts,
            **{name.strip(): x and asdict(x) for name, x in figures.items()},
            "answers": {"scores": worst.round(4).tolist(), "unsupported": unsupported.tolist()},
        }
    return {"tasks": tasks}
