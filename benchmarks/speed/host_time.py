"""The host time that a step of 256 requests adds to the engine and to the API process.

python -m benchmarks.speed.host_time --output results/host_time.json

vLLM's real engine runs a tiny model in this process, and each step's outputs go through the encoder
and decoder that carry them between processes. The times are the CPU time of this thread, as the
median over steps, without the tensor work that a GPU would do. Stock vLLM has a process of its
own, and the two take turns at each step, so that a busy machine slows both alike.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import print_table, save, verdict
from tests.support.checkpoints import build_checkpoint
from tests.support.offline import offline

REQUESTS, LIMIT_MS = 256, 1.0
VARIANTS = {
    "plain": {"decoding": "plain"},
    "eaacd, every row contrasted": {"eaacd_skip": "off"},
    "eaacd, with the skip": {},
}
# `sending` is the counts, the scheduler's update and the encoder. `planning` is our other host work
# in the worker: the plan, and the tables that it uploads. `api` is the decoder and the outputs.
STAGES = ("sending", "planning", "api")


class Clock:
    """Gives each moment to the innermost timed function that is running."""

    def __init__(self) -> None:
        self.seconds: Counter[str | None] = Counter()
        self._stage: str | None = None
        self._since = time.thread_time()

    def timed(self, stage: str | None, function: Any) -> Any:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            outer = self._switch(stage)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(outer)

        return run

    def time(self, stage: str | None, owner: Any, *names: str) -> None:
        for name in names:
            setattr(owner, name, self.timed(stage, getattr(owner, name)))

    def _switch(self, stage: str | None) -> str | None:
        now, left = time.thread_time(), self._stage
        self.seconds[left] += now - self._since
        self._stage, self._since = stage, now
        return left


def time_stock_code(clock: Clock, engine: Any) -> None:
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    encode = clock.timed("sending", MsgpackEncoder().encode)
    decode = clock.timed("api", MsgpackDecoder(EngineCoreOutputs).decode)
    get_output = engine.engine_core.get_output
    engine.engine_core.get_output = lambda: decode(encode(get_output()))
    clock.time("sending", engine.engine_core.engine_core.scheduler, "update_from_output")
    clock.time("api", engine.output_processor, "process_outputs")


def time_our_code(clock: Clock, runner: Any) -> None:
    from eaacd_vllm.engine import counting, skipping

    clock.time("planning", runner, "sample")
    clock.time("sending", runner.decoder.counting, "add_contrasted", "add_skipped")
    clock.time("sending", runner.prompt_logprobs_worker, "compute_prompt_token_id_logprobs")
    # Not counted: vLLM's own sampler, and what a GPU runs as a kernel or a graph.
    clock.time(None, type(runner).__bases__[-1], "sample")
    clock.time(None, runner, "_stock_logits")
    clock.time(None, counting, "tally")
    clock.time(None, skipping, "skippable")
    contrast = runner.decoder.jobs.contrast

    def untimed_contrast(*args: Any) -> Any:
        job = contrast(*args)
        return job._replace(compute=clock.timed(None, job.compute))

    runner.decoder.jobs.contrast = untimed_contrast


def steps_of(model: Path, decoding: str | None, steps: int) -> Iterator[Counter[str | None]]:
    """The seconds of each stage in `steps` decode steps, of each variant in turn."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sizes = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 4 * REQUESTS}
    with offline(model, decoding, kv_cache_memory_bytes=2**28, **sizes) as started:
        engine, clock = started.llm.llm_engine, Clock()
        time_stock_code(clock, engine)
        if decoding:
            time_our_code(clock, engine.model_executor.driver_worker.worker.model_runner)
        for name, options in VARIANTS.items():
            params = SamplingParams(temperature=0, max_tokens=steps + 4, ignore_eos=True)
            params.extra_args = options if decoding else None
            params.output_kind = RequestOutputKind.DELTA  # as for a stream
            for index in range(REQUESTS):
                engine.add_request(f"{name} {index}", {"prompt_token_ids": [7, index]}, params)
            engine.step()  # the prefill
            engine.step()
            for _ in range(steps):
                clock.seconds.clear()
                if len(engine.step()) != REQUESTS:
                    raise RuntimeError("A step did not hold every request.")
                yield clock.seconds
            while engine.has_unfinished_requests():
                engine.step()


_running = functools.cache(steps_of)


def next_step(model: Path, decoding: str | None, steps: int) -> Counter[str | None]:
    """After the last step, this shuts the engine down."""
    return next(_running(model, decoding, steps), Counter())


def summary(name: str, pairs: list[list[Counter[str | None]]]) -> dict[str, Any]:
    """`pairs` has stock vLLM's step, then ours."""
    row: dict[str, Any] = {"requests": name}
    for stage in STAGES:
        row[f"{stage}_ms"] = 1000 * median(ours[stage] - stock[stage] for stock, ours in pairs)
    for stage in ("sending", "api"):
        row[f"stock_{stage}_ms"] = 1000 * median(stock[stage] for stock, _ in pairs)
    return row | {
        "sending": verdict(row["sending_ms"], LIMIT_MS),
        "sending and planning": verdict(row["sending_ms"] + row["planning_ms"], LIMIT_MS),
        "api": verdict(row["api_ms"], LIMIT_MS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context) as stock,
        ProcessPoolExecutor(1, context) as ours,
    ):
        model = build_checkpoint("qwen-small", Path(folder))

        def both() -> list[Counter[str | None]]:
            turns = (stock, None), (ours, "eaacd")
            return [p.submit(next_step, model, method, args.steps).result() for p, method in turns]

        rows = [summary(name, [both() for _ in range(args.steps)]) for name in VARIANTS]
        both()  # shuts both engines down
    save(args.output, requests=REQUESTS, steps=args.steps, rows=rows)
    print_table(rows)


if __name__ == "__main__":
    main()
