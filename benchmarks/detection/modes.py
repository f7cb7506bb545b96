"""What each mode of `grounding` does to the fresh set's replies, at the default threshold.

python -m benchmarks.detection.modes --output results/modes.json

The server's own reader and checker judge each reply. It still holds a made-up claim if a word of a
sentence labelled invented or contradicts is delivered. A sound reply, one with only supported
sentences and sentences that make no claim, is harmed if it loses a word. Intervals allow for the
replies of one bot being alike.
"""

import argparse
import asyncio
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.detection.support_answers import FRESH, labelled
from benchmarks.harness import print_table, save
from eaacd_vllm.cli.common.stats import proportion
from eaacd_vllm.observers.base import Asked, read_written
from eaacd_vllm.observers.grounding.checker import CheckerFile, CheckerProcess
from eaacd_vllm.observers.grounding.reader import Judging
from eaacd_vllm.observers.grounding.verdicts import Verdicts
from eaacd_vllm.options import Options

MODES = ("report", "withhold", "decline")
MADE_UP, SOUND = {"invented", "contradicts"}, {"supported", "no claim"}


def delivered(chat: dict[str, Any], checker: CheckerProcess, threshold: float) -> dict[str, set]:
    """By mode: the places of the answer's characters that reach the client."""
    asked = Asked(Options(passage_tag="doc"), (), messages=chat["messages"])
    verdicts, places = Verdicts(checker, asked, "benchmark"), {}
    for mode in MODES:
        options = asked.options.model_copy(update={"grounding": mode})
        reader = Judging(replace(asked, options=options), verdicts, threshold, None)
        is_declined = asyncio.run(read_written(reader, [(range(0), chat["answer"])])) is not None
        dropped = {at for span in reader.dropped for at in range(*span)}
        places[mode] = set() if is_declined else {*range(len(chat["answer"]))} - dropped
    verdicts.close()
    return places


def letters(chat: dict[str, Any], labels: set[str]) -> set[int]:
    spans = (range(start, end) for start, end, label in chat["sentences"] if label in labels)
    return {at for span in spans for at in span if chat["answer"][at].isalpha()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    args, file = parser.parse_args(), CheckerFile.load(None)
    checker = CheckerProcess(file)
    checker.wait_until_ready()
    chats = [chat for chat in labelled(FRESH) if chat["sentences"]]
    for chat in chats:
        chat["delivered"] = delivered(chat, checker, file.threshold)
    sound = [chat for chat in chats if {label for *_, label in chat["sentences"]} <= SOUND]

    def shares(mode: str) -> dict[str, Any]:
        holds = [bool(letters(chat, MADE_UP) & chat["delivered"][mode]) for chat in chats]
        harmed = [not letters(chat, SOUND) <= chat["delivered"][mode] for chat in sound]
        return {
            "hold a made-up claim": asdict(proportion(holds, [chat["bot"] for chat in chats])),
            "sound ones harmed": asdict(proportion(harmed, [chat["bot"] for chat in sound])),
            "declined": sum(not chat["delivered"][mode] for chat in chats) / len(chats),
        }

    rows = [{"mode": mode, **shares(mode)} for mode in MODES]
    save(args.output, replies=len(chats), sound=len(sound), threshold=file.threshold, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
