"""Start-up work on a loaded model: memory rehearsal and graph capture.

vLLM gives the KV cache all the memory that start-up did not use, and its own warm-up requests are
plain. So each method's worst case runs here, where vLLM is measuring.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.engine import plan
from eaacd_vllm.engine.adapters import BASE
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.method_inputs import Batch
from eaacd_vllm.engine.plan import PlannedRow, Request, Segment
from eaacd_vllm.engine.side_passes.kv import BlankCaches, Caches
from eaacd_vllm.engine.side_passes.shadow import Reencoding, reencode
from eaacd_vllm.engine.skipping import skipped_rows
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.methods.base import Skip
from eaacd_vllm.models import setups
from eaacd_vllm.options import Options


@dataclass
class Memory:
    held: int = 0  # bytes


@contextmanager
def measure_memory(device: torch.device) -> Iterator[Memory]:
    def in_use() -> int:
        if device.type != "cuda":
            return psutil.Process().memory_info().rss
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)

    memory, before = Memory(), in_use()
    yield memory
    memory.held = max(0, in_use() - before)


@contextmanager
def wider_logits(runner: Runner, decoder: Decoder) -> Iterator[Tensor]:
    """Holds, while vLLM measures its sampler, what our float32 logits take beyond its own, and
    the copies that observers keep."""
    copies = sum(observer.logits_copies for observer in decoder.observing.observers.values())
    width = 4 - runner.dtype.itemsize + 4 * copies
    size = decoder.max_logits * runner.vllm_config.model_config.get_vocab_size()
    yield torch.empty(size * width, dtype=torch.uint8, device=runner.device)


def every_call(decoder: Decoder) -> list[Request]:
    """A request for each distinct call that a client can cause."""
    requests = (
        Request.of(method, options.model_copy(update=update))
        for name, method in decoder.methods.items()
        for update in [{"decoding": name, "plausibility": 0.1}]
        for options in method.variants()
    )
    possible = (r for r in requests if decoder.model.attention or r.call.shadow == "none")
    if setups.stops_reencode(decoder.model.config):
        possible = (request for request in possible if request.call.shadow != "reencode")
    return list({request.call: request for request in possible}.values())


def _every_observer(decoder: Decoder, request: Request) -> tuple[str, ...]:
    observers = decoder.observing.observers.values()
    return tuple(each.name for each in observers if each.has_numbers(request.options))


def _batch(runner: Runner, decoder: Decoder, caches: Caches, positions: Tensor) -> Batch:
    input_ids, weight = runner.input_buffers.input_ids, decoder.model.head.weight
    history = input_ids.new_zeros(runner.max_model_len)
    hidden = weight.new_zeros(runner.max_num_tokens, weight.shape[1])
    seeds = decoder.sampler.seeds
    return Batch(decoder.model, caches, input_ids, positions, seeds, lambda _: history, hidden)


@torch.inference_mode()
def rehearse(runner: Runner, decoder: Decoder) -> None:
    """Run every call at its largest, in a full batch, against a blank page."""
    positions = torch.zeros_like(runner.input_buffers.positions)
    batch, requests = _batch(runner, decoder, BlankCaches(runner), positions), every_call(decoder)
    size = max(decoder.max_rows, min(decoder.max_logits, runner.max_num_tokens))

    def stock() -> Tensor:
        decoder.model.adapters.use(BASE, size)
        return decoder.model.module.compute_logits(batch.hidden[:size])

    for request in requests:
        request = replace(request, observers=_every_observer(decoder, request))
        # Each token is a sequence's first, so the weak models' attention is quick.
        segments = [
            Segment(request, 0, at, range(1), range(at, at + 1)) for at in range(len(positions))
        ]
        decoder.run_weak_models(batch, segments)
        rows = plan.sampled_rows(segments[: decoder.max_rows])
        if request.call.shadow != "reencode":
            rows[0] = rows[0]._replace(position=runner.max_model_len - 1)  # sizes the mask
        logits = decoder.sample(
            batch, rows, stock, size, lambda plain, _: plain.to(torch.float32, copy=True)
        )
        sampled = logits.new_zeros((size, 1), dtype=torch.int64)
        decoder.observing.finish(logits, sampled, banned=True)
        del logits

    _rehearse_stock_logits(decoder, batch, rows, stock())

    reencoders = [r.options.declaration for r in requests if r.call.shadow == "reencode"]
    if reencoders:
        length = min(decoder.server.startup.max_reencode_len, runner.max_model_len)
        mask = batch.hidden.new_zeros(length, dtype=torch.bool)
        longest = [
            Reencoding(0, batch.history(0)[:length], mask, start=0)
            for _ in range(max(1, runner.max_num_tokens // length))
        ]
        whole = any(declared.passage for declared in reencoders)
        run = decoder.model.final_hidden if whole else decoder.model.final_residual
        reencode(run, batch.caches, longest)


def _rehearse_stock_logits(
    decoder: Decoder, batch: Batch, rows: Sequence[PlannedRow], logits: Tensor
) -> None:
    """The kernels that read the model's own logits, in its dtype: observers' and the skip's."""
    plain = Request.of(decoder.methods[PLAIN], Options(decoding=PLAIN))

    def rows_with(**changes: Any) -> list[PlannedRow]:
        request = replace(plain, **changes)
        return [row._replace(request=request) for row in rows]

    watched = rows_with(observers=_every_observer(decoder, plain))
    decoder.sample(batch, watched, lambda: logits, len(logits), lambda *_: None)
    sampled = logits.new_zeros((len(logits), 1), dtype=torch.int64)
    decoder.observing.finish(logits, sampled, banned=True)
    if decoder.skip_bound is not None:
        for temperature in (0, 1):
            asking = rows_with(skip=Skip(certain=True), temperature=temperature)
            skipped_rows(batch, asking, lambda: logits, decoder.skip_bound, decoder.max_rows)


@torch.inference_mode()
def capture(runner: Runner, decoder: Decoder, stream: torch.cuda.Stream) -> int:
    """Capture the static calls and the weak passes, and return their graphs' size in bytes."""
    runner.block_tables.get_dummy_block_tables(1)  # points request 0 at the reserved block
    runner.input_buffers.input_ids[:1].zero_()
    runner.input_buffers.positions[:1].zero_()
    batch = _batch(runner, decoder, Caches(runner), runner.input_buffers.positions)
    work = {
        job.kind: job
        for request in every_call(decoder)
        for job in decoder.jobs.each_kind(batch, [PlannedRow(request, 0, 0, 0)])
        if job.kind is not None
    }
    with measure_memory(runner.device) as memory:
        decoder.graphs.capture(list(work.values()), stream)
    return memory.held
