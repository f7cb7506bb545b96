"""`methods.base.Rows` on the live engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_kernels import attention_weights, uses_triton
from eaacd_vllm.declarations import Declaration
from eaacd_vllm.engine.model import TappedModel
from eaacd_vllm.engine.side_passes.kv import Caches
from eaacd_vllm.engine.side_passes.shadow import QueryShadow, Reencoding, Run, reencode
from eaacd_vllm.engine.side_passes.weak import WeakModel
from eaacd_vllm.engine.taps import FINAL, cache_query
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.head import Head


@dataclass
class Batch:
    """What the main pass left behind. A CUDA graph may use only the first four fields."""

    model: TappedModel
    caches: Caches
    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    seeds: Tensor  # [slots]: of vLLM's sampler
    history: Callable[[int], Tensor]  # a request's token ids, by its row in the batch
    hidden: Tensor  # [tokens, D]
    shadow_tokens: int = 0

    def positions_of(self, tokens: Tensor) -> Tensor:
        """From the device: under async scheduling, the host knows only an upper bound."""
        return self.positions.index_select(0, tokens).int()

    def model_inputs(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The token ids and rotary positions that the main pass gave these tokens."""
        if (rotary := self.model.rotary_positions) is not None:
            positions = rotary.index_select(1, tokens)
        return self.input_ids.index_select(0, tokens), positions


@dataclass
class MethodInputs:
    batch: Batch
    declared: Declaration
    weak: WeakModel | None
    hidden: Tensor
    length: int  # more than any position
    tokens: Tensor  # [R]: where each row stands in the batch's tokens
    requests: Tensor  # [R]: and in its requests
    positions: Tensor
    slots: Tensor  # [R]: where vLLM keeps each request's state
    head: Head = field(init=False)
    _experts: Experts | None = None

    def __post_init__(self) -> None:
        self.head = self.batch.model.head

    def experts(self) -> Experts:
        self._require("experts", self.declared.experts)
        return self._experts or self.batch.model.experts(self.residual(FINAL))

    def residual(self, layer: int) -> Tensor:
        self._require(f"residual layer {layer}", layer in self.batch.model.taps.streams)
        return self.batch.model.taps.streams[layer].index_select(0, self.tokens)

    def weak_logits(self) -> Tensor:
        self._require("weak model", self.weak)
        return cast(WeakModel, self.weak).logits(self.tokens)

    def attention(self) -> tuple[Tensor, int]:
        self._require("attention", self.declared.attention and self.batch.model.attention)
        model = self.batch.model
        cache = self.batch.caches.of(model.attention[-1])
        query = cache_query(model.attention[-1], model.taps.query.index_select(0, self.tokens))
        weights = attention_weights(query, cache, self.requests, self.positions, self.length)
        if (ranks := get_tensor_model_parallel_world_size()) > 1:
            # Every rank gets the same bits from this, and so picks the same mask. vLLM would hand
            # a 2-D tensor to a kernel that limits its width.
            weights = tensor_model_parallel_all_reduce(weights[:, None])[:, 0] / ranks
        return weights, cache.window

    def shadow(self, mask: Tensor, reencode: bool) -> Tensor | None:
        self._require("shadow and experts", self.declared.shadow and self.declared.experts)
        real = self.residual(FINAL)
        rows, shadow = self._shadow(mask, reencode, real, self.batch.model.final_residual)
        if not len(shadow):
            return None
        states, changed = self._with_real(real, shadow)
        return changed if rows is None else states.index_copy(0, rows, changed)

    def without_passage(self, reencode: bool) -> Tensor:
        self._require("shadow and passage", self.declared.shadow and self.declared.passage)
        model = self.batch.model
        mask = model.passage_marks.before(self.slots, self.positions, self.length)
        rows, shadow = self._shadow(mask, reencode, self.hidden, model.final_hidden)
        return shadow if rows is None else self.hidden.index_copy(0, rows, shadow)

    def _shadow(
        self, mask: Tensor, reencode: bool, real: Tensor, run: Run
    ) -> tuple[Tensor | None, Tensor]:
        """The rows that ran again, or None for all, and what `run` gives them instead of `real`."""
        masked = mask.any(-1)
        if uses_triton(mask.device) and not reencode:
            # Every row runs: finding those that need it would mean waiting for the device.
            return None, torch.where(masked[:, None], self._query(mask, slice(None), run), real)
        with gpu_sync_allowed():
            rows = masked.nonzero()[:, 0]
            if not len(rows):
                return rows, real[:0]
            return rows, (self._reencode if reencode else self._query)(mask, rows, run)

    def _query(self, mask: Tensor, rows: Tensor | slice, run: Run) -> Tensor:
        side = QueryShadow(self.batch.caches, self.requests[rows], self.positions[rows], mask[rows])
        self.batch.shadow_tokens += len(side.positions)
        return run(side, *self.batch.model_inputs(self.tokens[rows], side.positions))

    def _with_real(self, real: Tensor, shadow: Tensor) -> tuple[Tensor, Tensor]:
        """Both streams' expert states, for one read of the experts' weights."""
        both = self.batch.model.experts(torch.cat([real, shadow]))
        self._experts = Experts(*(part[: len(real)] for part in both))
        return self._experts.hidden, both.hidden[len(real) :]

    def _require(self, need: str, declared: object) -> None:
        """Start-up runs every method, so this stops no request."""
        if not declared:
            raise UserError(f"The method {self.declared.name} does not declare its {need}.")

    def _reencode(self, mask: Tensor, rows: Tensor | slice, run: Run) -> Tensor:
        model, mask = self.batch.model, mask[rows]
        narrowest = min(self.batch.caches.of(layer).window for layer in model.attention)
        first_masked = mask.byte().argmax(-1)
        columns = (self.requests[rows], self.positions[rows], first_masked)
        sequences = [
            # Once a window slides, the cache has dropped keys that the prefix would need.
            Reencoding(
                request,
                self.batch.history(request)[: position + 1],
                row_mask,
                start=first if position < narrowest else 0,
            )
            for row_mask, (request, position, first) in zip(
                mask, torch.stack(columns, 1).tolist(), strict=True
            )
        ]
        self.batch.shadow_tokens += sum(len(s.tokens) - s.start for s in sequences)
        return reencode(run, self.batch.caches, sequences)
