"""What a probe adds to the checker, if a sentence's score is the higher of their two.

python -m benchmarks.detection.second_opinion fresh --scores results/flags_fresh.jsonl \
    --url URL --output results/second_opinion_fresh.json

The server is that of release 0.2.0 with a `grounding_model`, since it gives the probe's score
alone. `--scores` is from `benchmarks.detection.flags`.
"""

import argparse
import json
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.detection import flags, support_answers
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.tune.checker.examples import CONTRADICTS, INVENTED
from eaacd_vllm.observers.grounding.checker import CheckerFile
from eaacd_vllm.observers.grounding.sources import question_of

PROBE_THRESHOLD = 0.6  # the one that suited Granite's help desk


def gains(rows: list[flags.Row]) -> dict[str, str | None]:
    """Paired differences from the checker alone."""
    labels, both, alone, groups = (
        np.array([row[key] for row in rows]) for key in ("label", "both", "unsupported", "group")
    )
    groups, wrong = (
        np.unique(groups, return_inverse=True)[1],
        np.isin(labels, (INVENTED, CONTRADICTS)),
    )
    kinds = {"all": wrong, INVENTED: labels == INVENTED, CONTRADICTS: labels == CONTRADICTS}
    found = {}
    for name, kind in kinds.items():
        among = kind | ~wrong
        gain = stats.auroc(wrong[among], both[among], alone[among], groups[among].tolist())
        found[f"AUROC gained, {name}"] = gain and gain.format("+z.3f")
    return found


def probe_scores(client: Client, file: str) -> list[float]:
    """For each sentence that `flags` judges, the probe's highest score of any part of it."""
    chats = support_answers.chats(file)
    places = [example.place for example in support_answers.examples(file)]

    def read(number: int) -> tuple[int, list[Json]]:
        asked, answer = chats[number]["messages"], chats[number]["answer"]
        messages = [*asked, {"role": "assistant", "content": answer}]
        # That release wants a passage, though the probe reads the whole prompt whichever it is.
        marked = {"passage": question_of(asked)}
        return number, client.ground(messages=messages, vllm_xargs=marked)

    with ThreadPool(8) as pool:
        probed = dict(tqdm(pool.imap(read, sorted({n for n, _, _ in places})), mininterval=10))
    within = ([x for x in probed[n] if x["start"] < b and a < x["end"]] for n, a, b in places)
    return [round(max((x["unsupported"] for x in own), default=0), 4) for own in within]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("set", choices=flags.FILES)
    parser.add_argument("--scores", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="its probe's scores are reused")
    args, threshold = parser.parse_args(), CheckerFile.load(None).threshold
    if not args.output.exists():
        with Client(args.url, args.api_key) as client:
            save(args.output, probe=probe_scores(client, flags.FILES[args.set]))
    probe = json.loads(args.output.read_text())["probe"]
    rows = [json.loads(line) for line in args.scores.read_text().splitlines()]
    for row, score in zip(rows, probe, strict=True):
        row |= {"probe": score, "both": max(score, row["unsupported"])}
    table = []
    for part, own in flags.parts(rows).items():
        alone, both = (
            flags.figures(own, "probe", PROBE_THRESHOLD),
            flags.figures(own, "both", threshold),
        )
        table.append({"part": part, "by": "probe"} | alone)
        table.append({"part": part, "by": "both"} | both | gains(own))
    save(args.output, figures=table, probe=probe)
    print_table(table)


if __name__ == "__main__":
    main()
