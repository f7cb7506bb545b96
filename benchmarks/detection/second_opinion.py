"""What a probe adds to the checker, if a sentence's score is the higher of their two.

python -m benchmarks.detection.second_opinion fresh --scores results/flags_fresh.jsonl \
    --url URL --output results/second_opinion_fresh.json

The server is that of release 0.2.0 with a `grounding_model`, since it gives the probe's score
alone. `--scores` is from `benchmarks.detection.flags`.
"""

import argparse
import json
import math
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.detection import flags, support_answers
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.common.client import Client, Json, add_server_arguments
from eaacd_vllm.cli.common.journal import digest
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


def probe_scores(client: Client, file: str, minutes: float) -> list[float | None]:
    """For each sentence that `flags` judges, the probe's highest score of any part of it. The bots
    or articles come in a random order, so those read within `minutes` are a fair sample."""
    chats = support_answers.chats(file)
    found, deadline = list(support_answers.examples(file)), time.monotonic() + 60 * minutes
    order = sorted({(digest(example.group), example.place[0]) for example in found})

    def read(number: int) -> list[Json] | None:
        if time.monotonic() > deadline:
            return None
        asked, answer = chats[number]["messages"], chats[number]["answer"]
        messages = [*asked, {"role": "assistant", "content": answer}]
        # That release wants a passage, though the probe reads the whole prompt whichever it is.
        marked = {"passage": question_of(asked)}
        return client.ground(messages=messages, vllm_xargs=marked)

    def score(number: int, start: int, end: int) -> float | None:
        if (sentences := probed[number]) is None:
            return None
        own = (x["unsupported"] for x in sentences if x["start"] < end and start < x["end"])
        return round(max(own, default=0), 4)

    numbers = [number for _, number in order]
    with ThreadPool(8) as pool:
        probed = dict(zip(numbers, tqdm(pool.imap(read, numbers), mininterval=10), strict=True))
    return [score(*example.place) for example in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("set", choices=flags.FILES)
    parser.add_argument("--scores", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=math.inf, help="to read for, at most")
    parser.add_argument("--output", type=Path, required=True, help="its probe's scores are reused")
    args, threshold = parser.parse_args(), CheckerFile.load(None).threshold
    if not args.output.exists():
        with Client(args.url, args.api_key) as client:
            save(args.output, probe=probe_scores(client, flags.FILES[args.set], args.minutes))
    probe = json.loads(args.output.read_text())["probe"]
    scored = zip(map(json.loads, args.scores.read_text().splitlines()), probe, strict=True)
    rows = [
        row | {"probe": score, "both": max(score, row["unsupported"])}
        for row, score in scored
        if score is not None
    ]
    table = []
    for part, own in flags.parts(rows).items():
        alone, both = (
            flags.figures(own, "probe", PROBE_THRESHOLD),
            flags.figures(own, "both", threshold),
        )
        table.append({"part": part, "by": "checker"} | flags.figures(own, "unsupported", threshold))
        table.append({"part": part, "by": "probe"} | alone)
        table.append({"part": part, "by": "both"} | both | gains(own))
    save(args.output, figures=table, probe=probe)
    print_table(table)


if __name__ == "__main__":
    main()
