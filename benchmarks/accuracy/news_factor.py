"""Does EAACD's gain on 100 items of News-FACTOR hold on the others?

vllm serve ibm-granite/granite-3.1-1b-a400m-instruct --decoding eaacd --block-size 4
python -m benchmarks.accuracy.news_factor --data DATA --output results/news_factor

The measure is the task's own, `acc_norm`. The 100 items that suggested the gain are left out, and
the rest come in a fixed random order, so `--limit` gives a fair sample. A second run resumes.
"""

import argparse
from pathlib import Path

from benchmarks.harness import save
from eaacd_vllm.cli.common.client import Client, add_server_arguments
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.prompts import Prompts
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.report import display
from eaacd_vllm.cli.eval.report.summary import summarise
from eaacd_vllm.cli.eval.report.verdict import verdict
from eaacd_vllm.cli.eval.run.contenders import parse_methods
from eaacd_vllm.cli.eval.run.runner import TaskRunner

ALREADY_SEEN = 100  # the items that accuracy.sh asks
MAX_CONTEXT = 65  # as there


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    data = dataset.load(TASKS["news_factor"], args.data)
    data = data.fair(data.sample[ALREADY_SEEN:][: args.limit])
    with Client(args.url, args.api_key) as client:
        prompts = Prompts(client, max_context=MAX_CONTEXT)
        runner = TaskRunner(prompts, Journal(args.output, client.origin), 24)
        (result,) = summarise(data, runner.run(data, parse_methods(["temper", "eaacd"])))
    display.show_task(result)
    print(verdict([result]))
    right = {
        method.method: "".join(str(int(item.correct[result.metric])) for item in method.items)
        for method in result.methods
    }
    save(args.output / "news_factor.json", model=client.info.model, items=result.n, right=right)


if __name__ == "__main__":
    main()
