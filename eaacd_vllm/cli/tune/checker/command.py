"""`eaacd tune --checker`: has an entailment model read the examples, and writes a checker file."""

import argparse
import json
import shlex
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tabulate import tabulate

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.client import Origin
from eaacd_vllm.cli.common.journal import Journal, key_of, pack_state, unpack_state
from eaacd_vllm.cli.common.progress import resumable_pool
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.tune.checker import examples, fit, ragtruth
from eaacd_vllm.cli.tune.checker.examples import Example
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import CheckerFile
from eaacd_vllm.observers.grounding.checker.evidence import Index
from eaacd_vllm.observers.grounding.checker.judging import EVIDENCE_TOKENS
from eaacd_vllm.observers.grounding.checker.model import EntailmentModel


def tune(args: argparse.Namespace, folder: Path) -> None:
    shipped, sources = CheckerFile.load(None), ragtruth.load(args.data)
    fitted_on = ragtruth.to_fit(sources, args.limit) if args.limit else shipped.fitted_on
    chosen = [source for source in sources if source.digest in fitted_on]
    if lacking := set(fitted_on) - {source.digest for source in chosen}:
        raise UserError(
            f"This copy of RAGTruth lacks {len(lacking)} of the {len(fitted_on)} sources that the "
            "shipped head was fitted on: choose your own with --limit, as in --limit 60."
        )
    found = [example for source in chosen for example in examples.of_ragtruth(source)]
    found += [*examples.help_desk(), *examples.written()]

    name = args.checker or shipped.model
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = EntailmentModel(name, shipped.revision if name == shipped.model else None, device, None)
    head, threshold, scores = fit.fit(found, _read(model, name, found, folder))
    file = CheckerFile(
        version=1,
        model=name,
        revision=model.revision,
        parameters=model.parameters,
        threshold=threshold,
        fitted_on=fitted_on,
        head=head,
    )
    files.write(args.output, file.model_dump_json() + "\n")

    rows = []
    for origin in dict.fromkeys(example.origin for example in found):
        own = [(e.label, e.group, scores[n]) for n, e in enumerate(found) if e.origin == origin]
        labels, groups, own_scores = zip(*own, strict=True)
        rows.append({"set": origin} | fit.figures(labels, groups, own_scores, threshold))
    print(f"Cross-validated by source, at the threshold {threshold}, with 95% intervals:\n")
    print(tabulate(rows, "keys", disable_numparse=True), end="\n\n")
    config = shlex.quote(json.dumps({"grounding_checker": str(args.output)}))
    print(printable(f"Wrote {args.output}; serve it with --decoding-config {config}"))


def _read(model: EntailmentModel, name: str, found: list[Example], folder: Path) -> NDArray:
    """Each example's features. They go through the journal, so that the command can resume."""
    journal = Journal(folder, Origin(model.dtype, None))
    indexes = {sources: Index(sources) for sources in {example.sources for example in found}}
    rows = []
    with resumable_pool(1, len(found), "sentences") as (_, bar):
        for example in found:
            claim = next(model.fitting(example.claim))
            evidence = indexes[example.sources].find(claim, EVIDENCE_TOKENS, model.count)
            key = key_of("features", name, model.revision, evidence.text, vars(claim))
            if not journal[key]:
                (output,) = model.read([(evidence.text, claim)])
                journal.add(key, features=pack_state(output.features.tolist()))
            rows.append(unpack_state(journal[key][0]["features"]))
            bar.update()
    return np.array(rows, float)
