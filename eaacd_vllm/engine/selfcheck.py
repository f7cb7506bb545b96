"""Proves at every start, on this device and this model, what serving takes for granted."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import set_random_seed

from eaacd_vllm.engine import plan, probe
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.graphs import Job, upload
from eaacd_vllm.engine.model import skipped_taps, uncompiled
from eaacd_vllm.engine.passes.kv import check_layout
from eaacd_vllm.engine.passes.shadow import QueryShadow
from eaacd_vllm.engine.plan import Request, Row, Span
from eaacd_vllm.engine.rows import Batch
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.engine.taps import FINAL
from eaacd_vllm.engine.warmup import every_call
from eaacd_vllm.errors import UserError

logger = logging.getLogger(f"vllm.{__name__}")

_ROWS = 6  # of a step that are checked; a graph pads them to 8
_FLOAT32_TOLERANCE = 1e-3


class Step(NamedTuple):
    decoder: Decoder
    batch: Batch
    spans: list[Span]

    def rows(self, request: Request | None = None) -> list[Row]:
        spans = [span._replace(request=request or span.request) for span in self.spans]
        return [span.row(at) for span in spans for at in span.positions][:_ROWS]

    def last_states(self) -> Tensor:
        """By token: what the main pass gave the last experts, or else the LM head."""
        return self.decoder.model.taps.streams.get(FINAL, self.batch.hidden)

    def jobs(self) -> Iterator[Job]:
        """One of each kind."""
        for request in every_call(self.decoder):
            yield from self.decoder.jobs.each_kind(self.batch, self.rows(request))


Pairs = Iterator[tuple[Tensor, Tensor]]  # ours, and what it should equal: each [rows, ...]


def _shadow(step: Step) -> Pairs:
    model, batch = step.decoder.model, step.batch
    if not model.attention:
        return
    tokens, requests, positions = upload([row.place for row in step.rows()], step.decoder.device)
    length = max(span.positions.stop for span in step.spans)
    mask = tokens.new_zeros((len(tokens), length), dtype=torch.bool)
    side = QueryShadow(batch.caches, requests, positions, mask)
    run = model.final_residual if model.uses_experts else model.final_hidden
    yield run(side, batch.input_ids[tokens], positions), step.last_states()[tokens]


def _experts(step: Step) -> Pairs:
    model, tokens = step.decoder.model, [row.token for row in step.rows()]
    hidden = step.batch.hidden[tokens]
    yield model.head.project(hidden), model.module.compute_logits(hidden)
    if model.uses_experts:
        with uncompiled(None, model.config):
            remixed = model.final_layer.remixed(model.taps.streams[FINAL][tokens])
        yield remixed, hidden


def _graphs(step: Step) -> Pairs:
    graphs = step.decoder.graphs
    for job in (job for job in step.jobs() if graphs.holds(job.kind)):
        rows = len(job.columns)
        replayed = tree_leaves(graphs.run(job))[0][:rows].clone()
        yield replayed, tree_leaves(graphs.run(job, replay=False))[0][:rows]


def _ranks(step: Step) -> Pairs:
    if get_tensor_model_parallel_world_size() == 1:
        return
    # Logits alone would prove little: ranks gather them, even from states that differ.
    found = [step.last_states()[[row.token for row in step.rows()]]]
    for job in step.jobs():
        leaves = tree_leaves(step.decoder.graphs.run(job))
        found += [leaf[: len(job.columns)].clone() for leaf in leaves if leaf is not None]
    ours = torch.cat([leaf.float().nan_to_num(0, 1e9, -1e9).flatten() for leaf in found])
    yield ours[None], _from_every_rank(ours)[:1]


class Check(NamedTuple):
    name: str
    claim: str
    flag: str  # to try if it fails
    tolerance: float  # in 16-bit dtypes; docs/performance.md gives the errors that were measured
    pairs: Callable[[Step], Pairs]


CHECKS = (
    Check(
        "shadow",
        "a shadow with an empty mask must equal the main pass",
        "--attention-backend TRITON_ATTN",
        0.15,
        _shadow,
    ),
    Check(
        "experts",
        "our experts' routed mix and our LM head must reproduce the model's own output",
        "--moe-backend triton",
        0.03,
        _experts,
    ),
    Check(
        "graphs", "a replayed graph must equal the eager result", "--enforce-eager", 0.03, _graphs
    ),
    Check(
        "ranks", "every rank must make the same choices", "--disable-custom-all-reduce", 0, _ranks
    ),
)


@torch.inference_mode()
def run(worker: Any) -> None:
    """Once the KV cache has its final size. Raises `UserError` on every rank, or on none."""
    runner, start = worker.model_runner, time.monotonic()
    errors: dict[str, float] = {}
    with gpu_sync_allowed():
        _check_plumbing(runner, runner.decoder)
        for check, error in measure(worker):
            _judge(check, error, runner)
            errors[check.name] = max(error, errors.get(check.name, 0.0))
    runner.decoder.counts.take()  # start-up is not traffic
    set_random_seed(runner.vllm_config.model_config.seed)
    if worker.rank == 0:
        figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        seconds = time.monotonic() - start
        logger.info("Decoding self-check passed in %.1f s; relative errors: %s", seconds, figures)


def measure(worker: Any, seed: int = 0) -> Iterator[tuple[Check, float]]:
    """Every comparison's error, on the prompts that `seed` draws."""
    for step in _steps(worker, seed):
        for check in CHECKS:
            yield from ((check, _error(*pair)) for pair in check.pairs(step))


def _check_plumbing(runner: Runner, decoder: Decoder) -> None:
    """That we can read the KV cache, and that a batch too large for a graph writes the taps."""
    model = decoder.model
    for layer in model.attention[:1] + model.attention[-1:]:
        check_layout(layer)
    largest_graph = runner.vllm_config.compilation_config.max_cudagraph_capture_size or 1
    model.taps.poison()
    runner._dummy_run(min(largest_graph + 1, runner.max_num_tokens))
    if model.taps.is_poisoned():
        raise skipped_taps()


def _steps(worker: Any, seed: int) -> Iterator[Step]:
    """The end of a prefill, which vLLM runs as a piecewise graph, and a decode step."""
    runner = worker.model_runner
    decoder, requests = runner.decoder, every_call(runner.decoder)
    methods = {request.call.method: request for request in reversed(requests)}.values()
    for state in probe.steps(worker, runner, seed):
        if decoder.model.taps.is_poisoned():
            raise skipped_taps()
        inputs = state.input_batch
        batch = runner.batch(inputs, state.hidden_states)
        spans = plan.spans(inputs, dict.fromkeys(inputs.req_ids, requests[0]))
        if len(decoder.graphs) or get_tensor_model_parallel_world_size() > 1:
            for request in methods:
                decoder.run_weak_models(batch, [span._replace(request=request) for span in spans])
        if spans[0].samples:
            yield (step := Step(decoder, batch, spans))
            if inputs.num_tokens == len(spans):  # so that a broken method fails now
                for request in methods:
                    decoder.graphs.run(decoder.jobs.contrast(batch, step.rows(request)[:1]))
        decoder.model.taps.poison()


def _error(ours: Tensor, expected: Tensor) -> float:
    """The median row's, since rounding sends a few healthy rows to another expert."""
    ours, expected = ours.float().flatten(1), expected.float().flatten(1)
    errors = (ours - expected).where(ours != expected, 0).norm(dim=1)  # −∞ equals −∞
    errors /= expected.nan_to_num(neginf=0).norm(dim=1).clamp(min=1e-20)
    return float(_from_every_rank(errors.median()).max())


def _judge(check: Check, error: float, runner: Runner) -> None:
    tolerance = check.tolerance
    if runner.vllm_config.model_config.quantization:  # activations may be rounded by batch
        tolerance *= 3
    elif runner.dtype == torch.float32:
        tolerance = min(tolerance, _FLOAT32_TOLERANCE)
    elif runner.vllm_config.cache_config.cache_dtype.startswith("fp8"):
        tolerance *= 3  # a GPU's attention then rounds its own intermediates to FP8 too
    if not error <= tolerance:  # also when NaN
        raise UserError(
            f"The self-check '{check.name}' failed: {check.claim}, but the relative error is "
            f"{error:.2g}, over {tolerance:.2g}. Try {check.flag}."
        )


def _from_every_rank(x: Tensor) -> Tensor:
    return tensor_model_parallel_all_gather(x[None].contiguous(), 0)
