"""Proves at every start, on this device and this model, what serving takes for granted."""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_vllm.engine import plan, stock
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.side_passes.kv import check_layout
from eaacd_vllm.engine.startup import trial_prompts
from eaacd_vllm.engine.startup.checks import CHECKS, NOISE, Check, Step, from_every_rank
from eaacd_vllm.engine.startup.warmup import every_call
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.errors import UserError

logger = logging.getLogger(f"vllm.{__name__}")

_FLOAT32_TOLERANCE = 1e-3
# One rank has nobody to share rows with, and a CPU would spend a minute on its largest step.
_LONE_CPU_TOKENS = 64
# Rounding sends about one healthy row in 80 to another expert, and a small engine checks only one
# row of a step. So a failed check runs on more random prompts, and is judged on all rows so far
# after each of these numbers of draws.
DRAWS = (1, 3, 5)


class Outcome(NamedTuple):
    error: float  # of the comparison that came out worst
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


@torch.inference_mode()
def run(worker: Any) -> bool:
    """Once the KV cache has its final size. Raises `UserError` on every rank, or on none.

    Under `self_check=warn`, it returns whether the check passed instead.
    """
    runner, start = worker.model_runner, time.monotonic()
    decoder = runner.decoder
    with gpu_sync_allowed(), _random_state_kept(runner.device):
        _check_plumbing(runner, decoder)
        # A pipeline's last stage cannot run prompts alone. It offers no method that they check.
        is_pipeline = runner.vllm_config.parallel_config.pipeline_parallel_size > 1
        outcomes = {} if is_pipeline else measure(worker)
    decoder.counting.discard()
    if not outcomes.pop(NOISE, Outcome(0, 0)).passed:
        decoder.sampler.noise_is_known = False
        logger.warning("vLLM's sampler draws other noise than we expect: no sample will skip.")

    for check, (error, tolerance) in ((c, o) for c, o in outcomes.items() if not o.passed):
        message = (
            f"The self-check '{check.name}' failed: {check.claim}, but the relative error is "
            f"{error:.2g}, over {tolerance:.2g}. {check.advice(decoder.model)}"
        )
        if decoder.server.startup.self_check == "refuse":
            raise UserError(message)
        logger.error("%s Serving all the same, for self_check=warn: answers may be wrong.", message)
    passed = all(outcome.passed for outcome in outcomes.values())
    if passed and outcomes and worker.rank == 0:
        figures = ", ".join(f"{check.name} {o.error:.1e}" for check, o in outcomes.items())
        seconds = time.monotonic() - start
        logger.info("Decoding self-check passed in %.1f s; relative errors: %s", seconds, figures)
    return passed


def measure(worker: Any, seed: int = 0) -> dict[Check, Outcome]:
    """Of each check that applies, on the prompts that `seed` and the next few seeds draw."""
    # Each comparison has its own pool, or a prefill's many rows would hide a fault in decoding.
    pools: dict[Check, dict[tuple[int, int], list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    outcomes: dict[Check, Outcome] = {}
    doubted: Sequence[Check] = CHECKS
    for draw in range(DRAWS[-1]):
        for number, step in enumerate(_steps(worker, seed + draw)):
            for check in doubted:
                for index, pair in enumerate(check.pairs(step)):
                    pools[check][number, index].append(_row_errors(*pair))
        if draw + 1 in DRAWS:
            for check in (check for check in doubted if check in pools):
                outcomes[check] = _judge(check, [*pools[check].values()], worker.model_runner)
            if not (doubted := [check for check, found in outcomes.items() if not found.passed]):
                break
    return outcomes


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """vLLM has seeded each data-parallel rank differently, so that they draw different samples."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def _check_plumbing(runner: Runner, decoder: Decoder) -> None:
    """That we can read the KV cache, and that the largest step writes every row of the taps.

    Some models divide the residual stream between ranks, but only in steps above some size.
    """
    model, tokens = decoder.model, runner.max_num_tokens
    for layer in model.attention[:1] + model.attention[-1:]:
        check_layout(layer)
    if runner.device.type == "cpu" and get_tensor_model_parallel_world_size() == 1:
        tokens = min(tokens, _LONE_CPU_TOKENS)
    model.taps.mark_unwritten()
    hidden, _ = runner._dummy_run(tokens)
    model.check_taps(min(tokens, len(hidden)))


def _steps(worker: Any, seed: int) -> Iterator[Step]:
    """The end of a prefill, which vLLM runs as a piecewise graph, a decode step, and drafts."""
    runner = worker.model_runner
    decoder, requests = runner.decoder, every_call(runner.decoder)
    methods = {request.call.method: request for request in reversed(requests)}.values()
    for state in trial_prompts.steps(worker, runner, seed, decoder.model.adapters):
        stock.vet(state, stock.Step, "runner.execute_model_state")
        inputs = state.input_batch
        decoder.model.check_taps(inputs.num_tokens)
        batch = runner.batch(inputs, state.hidden_states)
        segments = plan.segments(inputs, dict.fromkeys(inputs.req_ids, requests[0]))
        if len(decoder.graphs) or get_tensor_model_parallel_world_size() > 1:
            for request in methods:
                decoder.run_weak_models(
                    batch, [segment._replace(request=request) for segment in segments]
                )
        if segments[0].logits_rows:
            yield (step := Step(decoder, batch, segments, inputs))
            if inputs.num_tokens == len(segments):  # so that a broken method fails now
                for request in methods:
                    decoder.graphs.run(decoder.jobs.contrast(batch, step.rows(request)[:1]))
        decoder.model.adapters.restore()
        decoder.model.taps.mark_unwritten()


def _row_errors(ours: Tensor, expected: Tensor) -> Tensor:
    ours, expected = ours.float().flatten(1), expected.float().flatten(1)
    errors = (ours - expected).where(ours != expected, 0).norm(dim=1)  # −∞ equals −∞
    return errors / expected.nan_to_num(neginf=0).norm(dim=1).clamp(min=1e-20)


def _judge(check: Check, pools: list[list[Tensor]], runner: Runner) -> Outcome:
    """By each pool's median row, on the rank where that is worst."""
    tolerance = check.tolerance
    if runner.vllm_config.model_config.quantization:  # activations may be rounded by batch
        tolerance *= 3
    elif runner.dtype == torch.float32:
        tolerance = min(tolerance, _FLOAT32_TOLERANCE)
    elif runner.vllm_config.cache_config.cache_dtype.startswith("fp8"):
        tolerance *= 3  # a GPU's attention then rounds its own intermediates to FP8 too
    medians = torch.stack([torch.cat(pool).median() for pool in pools])
    return Outcome(float(from_every_rank(medians).max()), tolerance)
