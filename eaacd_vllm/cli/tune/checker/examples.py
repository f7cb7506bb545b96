"""The labelled sentences that a head is fitted on: RAGTruth's, and the package's own in `data/`."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.cli.tune.checker.ragtruth import Source
from eaacd_vllm.observers.grounding.checker import Claim, claims_of
from eaacd_vllm.observers.grounding.sentences import split

DATA = Path(__file__).with_name("data")
INVENTED, CONTRADICTS, SUPPORTED, NO_CLAIM = "invented", "contradicts", "supported", "no claim"
UNCLEAR = "unclear"  # in no fit and no figure
UNMARKED = "unmarked"  # RAGTruth does not say whether such a sentence makes a claim
HELP_DESK, WRITTEN = "help desk", "written"
UNMARKED_SHARE = 0.2  # nine in ten of RAGTruth's sentences are unmarked, and teach the least


class Example(NamedTuple):
    sources: tuple[str, ...]
    claim: Claim
    label: str
    origin: str
    group: str  # examples that share a source share this, and so a fold
    place: tuple[int, int, int] = (0, 0, 0)  # its answer's number, and its start and end there


def of_ragtruth(source: Source, unmarked_share: float = UNMARKED_SHARE) -> Iterator[Example]:
    """A sentence is unsupported if it overlaps a span that people marked."""
    group = source.digest
    for number, response in enumerate(source.responses):
        for each, claim in claims_of(response.response, split(response.response), source.question):
            marks = [m for m in response.labels if m.start < each.end and each.start < m.end]
            conflicts = all("Conflict" in mark.label_type for mark in marks)
            label = UNMARKED if not marks else CONTRADICTS if conflicts else INVENTED
            if marks or random.Random(f"{response.response}{each.end}").random() < unmarked_share:
                place = number, each.start, each.end
                yield Example((source.text,), claim, label, source.task, group, place)


def of_labelled(row: dict[str, Any], number: int, origin: str, group: str) -> Iterator[Example]:
    """`row` has sources, a question, an answer, and the start, end and label of its sentences."""
    for each, claim in claims_of(row["answer"], split(row["answer"]), row["question"]):
        labels = {label for a, b, label in row["sentences"] if a < each.end and each.start < b}
        worst = (x for x in (CONTRADICTS, INVENTED, UNCLEAR, SUPPORTED, NO_CLAIM) if x in labels)
        place = number, each.start, each.end
        yield Example(tuple(row["sources"]), claim, next(worst, UNCLEAR), origin, group, place)


def help_desk() -> Iterator[Example]:
    """Granite's answers from eight help articles, model-labelled."""
    lines = (DATA / "help_desk.jsonl").read_text("utf-8").splitlines()
    for number, row in enumerate(map(json.loads, lines)):
        found = of_labelled(row, number, HELP_DESK, digest(row["sources"][0]))
        yield from (example for example in found if example.label != UNCLEAR)


def written() -> Iterator[Example]:
    """Each case's sentences. One supported claim of each is also an invention, by construction:
    beside no source, or beside the sources of another case."""
    noise = random.Random(0)
    for path in sorted(DATA.glob("*.yaml")):
        content = yaml.safe_load(path.read_text("utf-8"))
        cases, origin = content["cases"], f"{WRITTEN}, {path.stem}"
        for number, case in enumerate(cases):
            sources, own = tuple(case["sources"]), []
            for label in (SUPPORTED, CONTRADICTS, INVENTED, NO_CLAIM):
                for entry in case.get(label, ()):
                    question, _, answer = entry.rpartition(" => ")
                    *_, (_, claim) = claims_of(answer, split(answer), question)
                    own.append(Example(sources, claim, label, origin, digest("".join(sources))))
            yield from own
            others = tuple(cases[number - len(cases) // 2]["sources"]) if number % 2 else ()
            moved = noise.choice([each for each in own if each.label == SUPPORTED])
            yield moved._replace(sources=others, label=INVENTED)
        for number, text in enumerate(content.get("courtesies", ())):
            sources = tuple(noise.choice(cases)["sources"]) if number % 3 else ()
            yield Example(sources, Claim(text), NO_CLAIM, origin, text)
