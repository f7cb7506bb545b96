"""At least N answerable SQuAD 2.0 questions, as JSON Lines for `eaacd eval`.

python benchmarks/accuracy/squad_answerable.py DATA 1000 > questions.jsonl

Passages are drawn at random and kept whole, so that fewer need computing. A larger sample
contains a smaller one.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS


def main(data: Path, wanted: int) -> None:
    by_passage = defaultdict(list)
    for item in dict.fromkeys(dataset.load(TASKS["squad2"], data).items):
        if item.answerable:
            by_passage[item.passage].append(item)
    for items in random.Random(0).sample(list(by_passage.values()), len(by_passage)):
        for item in items:
            row = {"question": item.question, "passage": item.passage, "answers": item.answers}
            print(json.dumps(row))
        if (wanted := wanted - len(items)) <= 0:
            break


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
