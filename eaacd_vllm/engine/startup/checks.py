"""What the self-check compares, and what to try when a comparison fails."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.model_executor.layers.attention import MLAAttention

from eaacd_vllm.engine import plan
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.graphs import Job, upload
from eaacd_vllm.engine.method_inputs import Batch
from eaacd_vllm.engine.model import TappedModel, uncompiled
from eaacd_vllm.engine.plan import PlannedRow, Request, Segment
from eaacd_vllm.engine.side_passes.shadow import QueryShadow
from eaacd_vllm.engine.skipping import noise_of
from eaacd_vllm.engine.startup.warmup import every_call
from eaacd_vllm.engine.stock import InputBatch
from eaacd_vllm.engine.taps import FINAL

_ROWS = 6  # of a step that are checked; a graph pads them to 8


class Step(NamedTuple):
    decoder: Decoder
    batch: Batch
    segments: list[Segment]
    inputs: InputBatch

    def rows(self, request: Request | None = None) -> list[PlannedRow]:
        segments = [
            segment._replace(request=request or segment.request) for segment in self.segments
        ]
        return [segment.row(at) for segment in segments for at in segment.positions][:_ROWS]

    def rows_by_adapter(self) -> Iterator[list[PlannedRow]]:
        """While each list is in use, so is its LoRA adapter."""
        adapters, slots = self.decoder.model.adapters, self.inputs.idx_mapping_np
        by_adapter = defaultdict(list)
        for row in self.rows():
            by_adapter[adapters.of_slot(slots[row.sequence])].append(row)
        for adapter, rows in by_adapter.items():
            adapters.use(adapter, len(rows))
            yield rows

    def last_states(self) -> Tensor:
        """By token: what the main pass gave the last experts, or else the LM head."""
        return self.decoder.model.taps.streams.get(FINAL, self.batch.hidden)

    def jobs(self) -> Iterator[Job]:
        """One of each kind."""
        for request in every_call(self.decoder):
            yield from self.decoder.jobs.each_kind(self.batch, self.rows(request))


Pairs = Iterator[tuple[Tensor, Tensor]]  # ours, and what it should equal: each [rows, ...]


def from_every_rank(x: Tensor) -> Tensor:
    return tensor_model_parallel_all_gather(x[None].contiguous(), 0)


def _shadow(step: Step) -> Pairs:
    model, batch = step.decoder.model, step.batch
    if not model.attention:
        return
    for rows in step.rows_by_adapter():
        tokens, requests = upload([row.place for row in rows], step.decoder.device)
        positions, length = batch.positions_of(tokens), max(s.positions.stop for s in step.segments)
        mask = tokens.new_zeros((len(tokens), length), dtype=torch.bool)
        side = QueryShadow(batch.caches, requests, positions, mask)
        run = model.final_residual if model.uses_experts else model.final_hidden
        yield run(side, *batch.model_inputs(tokens, positions)), step.last_states()[tokens]


def _experts(step: Step) -> Pairs:
    model = step.decoder.model
    for rows in step.rows_by_adapter():
        hidden = step.batch.hidden[tokens := [row.token for row in rows]]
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
    yield ours[None], from_every_rank(ours)[:1]


def _noise(step: Step) -> Pairs:
    """From equal logits, the sampler draws the token with the most noise."""
    decoder, rows = step.decoder, plan.sampled_rows(step.segments)
    if decoder.skip_bound is None or not decoder.sampler.noise_is_known:
        return
    columns = [(int(step.inputs.idx_mapping_np[row.sequence]), row.token) for row in rows]
    noise = noise_of(step.batch, *upload(columns, decoder.device))
    drawn = decoder.sampler.runner.sampler(torch.zeros_like(noise), step.inputs).sampled_token_ids
    yield noise.argmax(-1).view(1, -1), drawn.view(1, -1)


def _shadow_advice(model: TappedModel) -> str:
    last = model.attention[-1]
    plainest = "TRITON_MLA" if isinstance(last, MLAAttention) else "TRITON_ATTN"
    if model.head.weight.is_cuda and last.attn_backend.get_name() != plainest:
        return f"Try --attention-backend {plainest}."
    if last.kv_cache_dtype != "auto":
        return "Try --kv-cache-dtype auto."
    return "Offer only methods with no shadow and no second model."


def _experts_advice(model: TappedModel) -> str:
    if not model.uses_experts:
        return "Serve this model without --decoding."
    # Left to choose, we give an unquantised last layer the Triton kernel already.
    named, quantised = model.config.kernel_config.moe_backend, model.config.quant_config is not None
    if model.head.weight.is_cuda and named != "triton" and (quantised or named != "auto"):
        return "Try --moe-backend triton."
    return "This family's last layer is not one that we know: offer only methods without experts."


class Check(NamedTuple):
    name: str
    claim: str
    tolerance: float  # in 16-bit dtypes; docs/results/performance.md has the measured errors
    pairs: Callable[[Step], Pairs]
    advice: Callable[[TappedModel], str]


# Its failure only turns the skip off for sampled rows.
NOISE = Check("noise", "the sampler must draw with our noise", 0, _noise, lambda _: "")
CHECKS = (
    Check(
        "shadow",
        "a shadow with an empty mask must equal the main pass",
        0.15,
        _shadow,
        _shadow_advice,
    ),
    Check(
        "experts",
        "our experts' routed mix and our LM head must reproduce the model's own output",
        0.03,
        _experts,
        _experts_advice,
    ),
    Check(
        "graphs",
        "a replayed graph must equal the eager result",
        0.03,
        _graphs,
        lambda _: "Try --enforce-eager.",
    ),
    Check(
        "ranks",
        "every rank must make the same choices",
        0,
        _ranks,
        lambda _: "Try --disable-custom-all-reduce.",
    ),
    NOISE,
)
