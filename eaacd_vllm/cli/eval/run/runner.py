"""Runs every method over a data set's sample, a batch of items at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from multiprocessing.pool import ThreadPool

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.common.progress import resumable_pool
from eaacd_vllm.cli.common.prompts import Prompts, TooLong
from eaacd_vllm.cli.eval.data.dataset import Dataset
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.run.asker import GREEDY, Asker, ItemJob, Reply, Sampling, Score
from eaacd_vllm.cli.eval.run.contenders import PLAIN, Contender
from eaacd_vllm.cli.eval.run.grading import Grader, Outcome, grade
from eaacd_vllm.cli.tables.sheet import Marks
from eaacd_vllm.errors import UserError

Outcomes = dict[str, dict[str, list[Outcome]]]  # by variant, by method's label, in sample order


@dataclass(frozen=True)
class TaskRunner:
    prompts: Prompts
    journal: Journal
    concurrency: int = 64
    marks: Marks = field(default_factory=dict)
    sampling: Sampling = GREEDY
    graders: Mapping[str, Grader] = field(default_factory=dict)  # by task

    @property
    def client(self) -> Client:
        return self.prompts.client

    def check(self, methods: Sequence[Contender]) -> None:
        """Have the server refuse a method or an option now, rather than an hour in."""
        for method in methods:
            self.client.require(method.decoding)
            if method.endorse and self.sampling.temperature:
                raise UserError("endorse does its own sampling: write endorse:temperature=T.")
        for method in methods:
            if len(method.xargs) > 1:
                xargs = method.xargs | ({"passage": "Hi"} if method.needs_passage else {})
                self.client.complete(prompt="Hi", max_tokens=1, vllm_xargs=xargs)
        if system := self.prompts.system:
            other = self.client.tokenize_chat("Hi", f"Another. {system}")
            if self.client.tokenize_chat("Hi", system) == other:
                raise UserError(
                    "The server's chat template drops system messages: put the text of --system "
                    "into --template, with --chat."
                )

    def run(
        self,
        data: Dataset,
        methods: Sequence[Contender],
        traced: bool = False,
        layers: Sequence[int] = (),
    ) -> Outcomes:
        shared = data.task, self.prompts, self.journal
        askers = [Asker(method, *shared, traced, layers, self.sampling) for method in methods]
        outcomes: Outcomes = {v: {method.label: [] for method in methods} for v in data.variants}
        grader = self.graders.get(data.task.name)
        verdict = partial(grader.verdict, journal=self.journal) if grader else None
        grading = partial(grade, data.task, marks=self.marks, verdict=verdict)
        # The questions of one passage go together, or the prefix cache would have dropped it.
        order = sorted(range(len(data.sample)), key=data.groups.__getitem__)
        total = len(data.sample) * len(methods) * len(data.variants)
        with resumable_pool(self.concurrency, total, data.task.name) as (pool, bar):
            # All methods take a batch in turn, while its contexts are still in the prefix cache.
            for start in range(0, len(data.sample), self.concurrency):
                batch = order[start : start + self.concurrency]
                warm: set[tuple[int, ...]] = set()
                for variant, asker in product(data.variants, askers):
                    bar.set_postfix_str(asker.method.label)
                    part = data.in_variant(variant)
                    items = [part.items[data.sample[at]] for at in batch]
                    draws = [data.draws[at] for at in batch]
                    jobs = pool.starmap(partial(_plan, asker, part), zip(items, draws, strict=True))
                    self._prefill(pool, jobs, warm)
                    self.journal.start_clock()
                    replies = []
                    for reply in pool.imap(_run, jobs):
                        replies.append(reply)
                        bar.update()
                    # Only now, so that the grader's time is not charged to the method.
                    graded = pool.starmap(grading, zip(items, replies, strict=True), chunksize=1)
                    outcomes[variant][asker.method.label] += graded
        for by_method in outcomes.values():
            for label, found in by_method.items():
                by_method[label] = [o for _, o in sorted(zip(order, found, strict=True))]
        every = (o for by_method in outcomes.values() for own in by_method.values() for o in own)
        if all(outcome.kind == "too long" for outcome in every):
            raise UserError(
                f"No prompt of {data.task.name} fits the server's --max-model-len of "
                f"{self.client.info.max_model_len}: raise it, or cut prompts with --max-context."
            )
        return outcomes

    def _prefill(self, pool: ThreadPool, jobs: list[ItemJob], warm: set[tuple[int, ...]]) -> None:
        """Cache the contexts before the clock starts, or the first method would pay for all."""

        def send(tokens: tuple[int, ...]) -> None:
            self.client.complete(prompt=tokens, max_tokens=1, vllm_xargs=PLAIN.xargs)

        contexts = {tuple(job.context[:-1]) for job in jobs}  # each method reruns the last token
        pool.map(send, contexts - warm - {()}, chunksize=1)
        warm |= contexts


def _plan(asker: Asker, data: Dataset, item: Item, draw: int) -> ItemJob:
    with suppress(TooLong):
        if not item.choices:
            return asker.answering(data.prompt(item), item.question, item.passage, draw)
        endings = [data.task.delimiter + (choice or " ") for choice in item.choices]
        return asker.scoring(data.prompt(item), item.question, endings, item.passage)
    return ItemJob(lambda: None, [])


def _run(job: ItemJob) -> Sequence[Score] | Reply | None:
    with suppress(TooLong):  # Self-Endorsement writes further prompts as it goes
        return job.run()
    return None
