"""Start-up work on a loaded model: memory rehearsal, graph capture and self-checks.

vLLM gives the KV cache all the memory that start-up did not use, and its own warm-up requests are
plain. So each method's worst case runs here, where vLLM is measuring.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from eaacd_vllm.engine import plan
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.passes.kv import BlankCaches, Caches, check_layout
from eaacd_vllm.engine.passes.shadow import Reencoding, reencode
from eaacd_vllm.engine.plan import Request, Span
from eaacd_vllm.engine.rows import Batch
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted


@dataclass
class Memory:
    held: int = 0  # bytes


@contextmanager
def measure_memory(runner: Any) -> Iterator[Memory]:
    def in_use() -> int:
        if runner.device.type != "cuda":
            return psutil.Process().memory_info().rss
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(runner.device)

    memory, before = Memory(), in_use()
    yield memory
    memory.held = max(0, in_use() - before)


def _requests(decoder: Decoder) -> list[Request]:
    """One for each distinct call that a client can cause."""
    requests = (
        Request.of(method, Admitted(options=options.model_copy(update=update)))
        for name, method in decoder.methods.items()
        for update in [{"decoding": name, "plausibility": 0.1}]
        for options in method.variants()
    )
    return list({request.call: request for request in requests}.values())


def _batch(runner: Any, caches: Caches) -> Batch:
    zeros = runner.input_buffers.input_ids.new_zeros(runner.max_model_len)
    return Batch(runner.decoder.model, caches, runner.input_buffers.input_ids, lambda _: zeros)


@torch.inference_mode()
def rehearse(runner: Any) -> None:
    """Run every call at its largest, against a blank page."""
    decoder, batch = runner.decoder, _batch(runner, BlankCaches(runner))
    hidden = decoder.graphs.hidden.new_zeros(runner.max_num_tokens, decoder.graphs.hidden.shape[1])
    allowed = hidden.new_ones((runner.max_num_reqs, decoder.model.head.vocab), dtype=torch.bool)
    last = runner.max_model_len - 1
    for request in _requests(decoder):
        # Each token is a sequence's first, so the weak models' attention is quick.
        spans = [Span(request, 0, token, range(1), True) for token in range(len(hidden))]
        decoder.run_weak_models(batch, spans)
        rows = plan.sampled_rows(spans[: decoder.max_rows])
        if request.shadow != "reencode":
            rows[0] = rows[0]._replace(position=last)  # sizes the mask
        decoder.logits(batch, hidden, rows, hidden.clone, size=len(rows), allowed=allowed)

    if any(request.shadow == "reencode" for request in _requests(decoder)):
        length = min(decoder.server.startup.max_reencode_len, runner.max_model_len)
        mask = hidden.new_zeros(length, dtype=torch.bool)
        longest = [
            Reencoding(0, batch.history(0)[:length], mask, start=0)
            for _ in range(max(1, runner.max_num_tokens // length))
        ]
        reencode(decoder.model, batch.caches, longest)


@torch.inference_mode()
def capture(runner: Any, keep: bool) -> int:
    """Capture the static calls' CUDA graphs, and return their size in bytes.

    vLLM may first capture against a throwaway KV cache to learn that size; those are not kept.
    """
    graphs = runner.decoder.graphs
    if runner.device.type != "cuda" or not runner.needs_cudagraph_capture():
        return 0
    runner.block_tables.get_dummy_block_tables(1)  # points request 0 at the reserved block
    runner.input_buffers.input_ids[:1].zero_()
    batch = _batch(runner, Caches(runner))
    with measure_memory(runner) as memory:
        for request in _requests(runner.decoder):
            if graphs.is_static(request.call):
                graphs.capture(request.call, batch, plan.table([plan.Row(request, 0, 0, 0)]))
    if keep:
        runner.decoding_memory.held += memory.held
    else:
        graphs.discard()
    return memory.held


@torch.inference_mode()
def verify(runner: Any) -> None:
    """Check that we can read the KV cache, and that every kind of step writes the taps."""
    model = runner.decoder.model
    for layer in (model.attention[0], model.attention[-1]):
        check_layout(layer)
    # No graph, a piecewise one and a full one, where vLLM has them. One token goes last: a model
    # that is first compiled for it would run no other size.
    largest_graph = runner.compilation_config.max_cudagraph_capture_size or 0
    for tokens in sorted({largest_graph + 1, 2, 1}, reverse=True):
        model.taps.poison()
        runner._dummy_run(min(tokens, runner.max_num_tokens), uniform_decode=tokens == 1)
        if model.taps.is_poisoned():
            raise UserError(
                "The compiled model skips eaacd-vllm's taps; set VLLM_DISABLE_COMPILE_CACHE=1, "
                "or pass -cc.mode=0."
            )
    runner.decoder.counts.take()  # start-up is not traffic
