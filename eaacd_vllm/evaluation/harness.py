"""Our items as a task of lm-evaluation-harness, and the server as one of its models.

The harness builds the few-shot prompts and requests and routes the replies to the scorer. Its own
`local-completions` model cannot name a method when scoring, and its own scorer takes the first of
tied choices, so those two parts are ours.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from itertools import groupby
from multiprocessing.pool import ThreadPool
from typing import Any

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate

from eaacd_vllm.evaluation.decoder import Decoder, Job
from eaacd_vllm.evaluation.grading import Outcome, grade_answer, grade_choices
from eaacd_vllm.evaluation.item import Item
from eaacd_vllm.evaluation.methods import PLAIN
from eaacd_vllm.evaluation.tasks import Task

Doc = dict[str, int]  # only an index: the harness would render text that it finds as Jinja


class ServerLM(LM):
    def __init__(
        self,
        decoder: Decoder,
        items: Sequence[Item],
        pool: ThreadPool,
        warm: set[tuple[int, ...]],
        advance: Callable[[], Any],
    ) -> None:
        super().__init__()
        self.decoder, self.items, self.pool = decoder, items, pool
        self.warm, self.advance = warm, advance

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        def plan(group: list[Instance]) -> Job:
            choices = [request.args[1] for request in group]
            return self.decoder.scoring(group[0].args[0], self._question(group[0]), choices)

        groups = [list(group) for _, group in groupby(requests, lambda request: request.doc_id)]
        return [score for scores in self._run(self.pool.map(plan, groups)) for score in scores]

    def generate_until(self, requests: list[Instance]) -> list[Any]:
        def plan(request: Instance) -> Job:
            return self.decoder.answering(request.args[0], self._question(request))

        return self._run(self.pool.map(plan, requests))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise NotImplementedError("No task here measures perplexity.")

    def _question(self, request: Instance) -> str:
        return self.items[request.doc["index"]].question

    def _run(self, jobs: list[Job]) -> list[Any]:
        # Contexts are cached before the clock starts, or the first method would pay for them all.
        contexts = {tuple(job.context[:-1]) for job in jobs}  # each method reruns the last token
        self.pool.map(self._prefill, contexts - self.warm - {()}, chunksize=1)
        self.warm |= contexts
        self.decoder.journal.start_clock()
        replies = {}
        for i, reply in self.pool.imap_unordered(lambda i: (i, jobs[i].run()), range(len(jobs))):
            replies[i] = reply
            self.advance()
        return [replies[i] for i in range(len(jobs))]

    def _prefill(self, tokens: tuple[int, ...]) -> None:
        self.decoder.client.complete(prompt=tokens, max_tokens=1, vllm_xargs=PLAIN.xargs)


def run(lm: ServerLM, task: Task, shots: list[int], sample: list[int]) -> list[Outcome]:
    items, outcomes = lm.items, {}

    def process_results(doc: Doc, replies: list[Any]) -> dict[str, float]:
        item = items[doc["index"]]
        if item.choices:
            outcome = grade_choices(task, item, replies)
        else:
            outcome = grade_answer(task, item, replies[0])
        outcomes[doc["index"]] = outcome
        return {"acc": float(outcome.correct["acc"])}

    def target(doc: Doc) -> int | str:
        item = items[doc["index"]]
        return item.gold if item.choices else item.answers[0]

    config = {
        "task": task.name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_dict({"index": sample})},
        "test_split": "test",
        "doc_to_text": lambda doc: task.template.replace(
            "{question}", items[doc["index"]].question
        ),
        "doc_to_target": target,
        "target_delimiter": task.delimiter,
        # The same examples for every item, so that the prefix cache holds them.
        "num_fewshot": len(shots),
        "fewshot_config": {"sampler": "first_n", "samples": [{"index": i} for i in shots]},
        "process_results": process_results,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    if items[0].choices:
        config["output_type"] = "multiple_choice"
        config["doc_to_choice"] = lambda doc: [c or " " for c in items[doc["index"]].choices]
    else:
        config["output_type"] = "generate_until"
        config["generation_kwargs"] = {"until": list(task.stop)}
    with redirect_stderr(io.StringIO()):  # the harness draws a progress bar for every call
        tasks = {"tasks": {task.name: ConfigurableTask(config=config)}}
        evaluate(lm, tasks, bootstrap_iters=0, log_samples=False)
    return [outcomes[index] for index in sample]
