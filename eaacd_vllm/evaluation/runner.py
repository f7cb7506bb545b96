"""Runs every method over a data set's sample, a batch of items at a time."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from tqdm import tqdm

from eaacd_vllm.client import Client
from eaacd_vllm.errors import UserError
from eaacd_vllm.evaluation.dataset import Dataset
from eaacd_vllm.evaluation.decoder import Decoder
from eaacd_vllm.evaluation.grading import Outcome
from eaacd_vllm.evaluation.journal import Journal
from eaacd_vllm.evaluation.methods import Method
from eaacd_vllm.evaluation.scoring import Prompts

Outcomes = dict[str, dict[str, list[Outcome]]]  # by variant, by method's label, in sample order


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, UserError):
        print("The replies so far are saved: the same command resumes.", file=sys.stderr)
        raise


@dataclass(frozen=True)
class Runner:
    client: Client
    journal: Journal
    concurrency: int = 64
    chat: bool = False
    max_context: int | None = None

    def check(self, methods: Sequence[Method]) -> None:
        """Have the server refuse a method or an option now, rather than an hour in."""
        for method in methods:
            self.client.require(method.decoding)
        for method in methods:
            if len(method.xargs) > 1:
                self.client.complete(prompt="Hi", max_tokens=1, vllm_xargs=method.xargs)

    def run(self, data: Dataset, methods: Sequence[Method], traced: bool = False) -> Outcomes:
        from eaacd_vllm.evaluation import harness  # takes seconds: not before the input is checked

        prompts = Prompts(self.client, self.chat, self.max_context)
        decoders = [
            Decoder(method, data.task, prompts, self.journal, traced and not method.endorse)
            for method in methods
        ]
        outcomes: Outcomes = {v: {method.label: [] for method in methods} for v in data.variants}
        total = len(data.sample) * len(methods) * len(data.variants)
        # ThreadPool's threads are daemons, so Ctrl-C need not wait for the requests in flight.
        with (
            _resumable(),
            ThreadPool(min(self.concurrency, len(data.sample))) as pool,
            tqdm(total=total, desc=data.task.name, file=sys.stderr, smoothing=0) as bar,
        ):
            # All methods take a batch in turn, while its contexts are still in the prefix cache.
            for start in range(0, len(data.sample), self.concurrency):
                batch = data.sample[start : start + self.concurrency]
                warm: set[tuple[int, ...]] = set()
                for variant, items in data.variants.items():
                    for decoder in decoders:
                        bar.set_postfix_str(decoder.method.label)
                        lm = harness.ServerLM(decoder, items, pool, warm, bar.update)
                        graded = harness.run(lm, data.task, data.shots, batch)
                        outcomes[variant][decoder.method.label] += graded
        if prompts.cut and not self.max_context:
            print(
                f"warning: {len(prompts.cut)} prompts of {data.task.name} lost their start to fit "
                f"the server's --max-model-len of {self.client.info.max_model_len}.",
                file=sys.stderr,
            )
        return outcomes
