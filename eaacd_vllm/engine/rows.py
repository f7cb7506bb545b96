"""`methods.base.Rows` on the live engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from eaacd_kernels import attention_weights, uses_triton
from eaacd_vllm.engine.model import TappedModel
from eaacd_vllm.engine.passes.kv import Caches
from eaacd_vllm.engine.passes.shadow import QueryShadow, Reencoding, reencode
from eaacd_vllm.engine.taps import FINAL
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.head import Head


@dataclass
class Batch:
    """What the main pass left behind. A CUDA graph may use only the first three fields."""

    model: TappedModel
    caches: Caches
    input_ids: Tensor  # [tokens]
    history: Callable[[int], Tensor]  # a request's token ids, by its row in the batch
    weak_logits: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    shadow_tokens: int = 0


@dataclass
class EngineRows:
    batch: Batch
    method: str
    hidden: Tensor
    tokens: Tensor  # [R]: where each row stands in the batch's tokens
    requests: Tensor  # [R]: and in its requests
    positions: Tensor
    length: int  # more than any position
    head: Head = field(init=False)

    def __post_init__(self) -> None:
        self.head = self.batch.model.head

    def experts(self) -> Experts:
        return self.batch.model.experts(self.residual(FINAL))

    def residual(self, layer: int) -> Tensor:
        return self.batch.model.taps.streams[layer][self.tokens]

    def weak_logits(self) -> Tensor:
        return self.batch.weak_logits[self.method](self.tokens)

    def attention(self) -> tuple[Tensor, int]:
        model = self.batch.model
        cache = self.batch.caches.of(model.attention[-1])
        query = model.taps.query[self.tokens]
        weights = attention_weights(query, cache, self.requests, self.positions, self.length)
        if (ranks := get_tensor_model_parallel_world_size()) > 1:
            # Every rank gets the same bits from this, and so picks the same mask.
            weights = tensor_model_parallel_all_reduce(weights) / ranks
        return weights, cache.window

    def shadow(self, mask: Tensor, reencode: bool) -> Tensor | None:
        residual, masked = self.residual(FINAL), mask.any(-1)
        if uses_triton(mask.device) and not reencode:
            # Every row runs: finding those that need it would mean waiting for the device.
            residual = torch.where(masked[:, None], self._query(mask, slice(None)), residual)
        else:
            with gpu_sync_allowed():
                rows = masked.nonzero()[:, 0]
                if not len(rows):
                    return None
                residual[rows] = (self._reencode if reencode else self._query)(mask, rows)
        return self.batch.model.experts(residual).hidden

    def _query(self, mask: Tensor, rows: Tensor | slice) -> Tensor:
        side = QueryShadow(self.batch.caches, self.requests[rows], self.positions[rows], mask[rows])
        self.batch.model.run(side, self.batch.input_ids[self.tokens[rows]], side.positions)
        self.batch.shadow_tokens += len(side.positions)
        return side.final_residual

    def _reencode(self, mask: Tensor, rows: Tensor | slice) -> Tensor:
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
        return reencode(model, self.batch.caches, sequences)
