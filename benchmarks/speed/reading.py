"""How the time and memory to load questions or a log grow from 10,000 rows to 100,000.

python -m benchmarks.speed.reading --output results/reading.json
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

SIZES = (10_000, 100_000)
TARGET = 10  # for the whole process, which is what a user waits for


def rows(count: int) -> Iterator[dict[str, str]]:
    """Like a help desk's export: four questions a passage, and one of them has no answer."""
    generator = random.Random(0)
    words = ["".join(generator.choices(ascii_lowercase, k=5)) for _ in range(5000)]
    for number in range(count):
        if number % 4 == 0:
            passage = " ".join(generator.choices(words, k=80))
        yield {
            "id": f"T-{number}",
            "question": " ".join(generator.choices(words, k=10)) + "?",
            "passage": passage,
            "answer": "; ".join(generator.choices(words, k=2)) if number % 4 else "",
        }


def chat(row: dict[str, str]) -> list[dict[str, str]]:
    question = f"<doc>{row['passage']}</doc> {row['question']}"
    reply = f"It is {row['answer']}. See {row['id']}."
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".log":
            file.writelines(json.dumps({"messages": chat(row)}) + "\n" for row in rows(count))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        else:
            writer = csv.DictWriter(file, ["id", "question", "passage", "answer"])
            writer.writeheader()
            writer.writerows(rows(count))


def usage() -> tuple[float, float]:
    """This process's CPU seconds, which a busy machine disturbs least, and its peak MiB."""
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def load(path: Path, count: int) -> dict[str, float]:
    from eaacd_vllm.cli.audit.logs import LogReader
    from eaacd_vllm.cli.eval.data import dataset
    from eaacd_vllm.cli.eval.data.tasks import TASKS

    before = usage()
    if path.suffix == ".log":
        assert len(LogReader({}, None, None, print).read([path]).replies) == count
    else:
        task = replace(TASKS["custom"], answer_separator=";", unanswerable=True)
        assert len(dataset.load(task, path).groups) == count
    seconds, mib = usage()
    return {
        "process, s": seconds,
        "process, MiB": mib,
        "loading alone, s": seconds - before[0],
        "loading alone, MiB": mib - before[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3, help="the least of them is taken")
    args = parser.parse_args()
    table = []
    fresh = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "jsonl", "log"):
            paths = {count: Path(folder, f"{count}.{kind}") for count in SIZES}
            for count, path in paths.items():
                write(path, count)
            runs = [
                [fresh.apply(load, (path, count)) for count, path in paths.items()]
                for _ in range(args.repeats)
            ]
            for measure in runs[0][0]:
                small, large = (min(run[size][measure] for run in runs) for size in (0, 1))
                figures = {"10,000": small, "100,000": large, "ratio": large / small}
                table.append({"file": kind, "measure": measure, **figures})

    # Only now, because it imports PyTorch, and a child's peak memory starts from its parent's.
    from benchmarks.harness import print_table, save

    save(args.output, rows=table)
    print_table(table)
    if any(row["ratio"] >= TARGET for row in table if row["measure"].startswith("process")):
        raise SystemExit(f"Ten times the rows took {TARGET} times as much or more.")


if __name__ == "__main__":
    main()
