"""Step 7: the model again, with some positions hidden. Neither shadow writes to the KV cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from eaacd_kernels.dense import dense_attention
from eaacd_vllm.engine.kernels import KERNELS
from eaacd_vllm.engine.side_passes.kv import Caches
from eaacd_vllm.engine.taps import AttentionLayer, SidePass

_QUERY_TILE = 512  # bounds the attention scores of a long sequence

Run = Callable[[SidePass, Tensor, Tensor], Tensor]  # the model, from token ids and positions


@dataclass
class QueryShadow(SidePass):
    """Only each row's own token runs again, against the real cache."""

    caches: Caches
    requests: Tensor
    positions: Tensor
    mask: Tensor | None

    def attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, out: Tensor
    ) -> None:
        where = self.caches.of(layer), self.requests, self.positions, self.mask
        KERNELS.shadow_attention(query, key, value, *where, out)


@dataclass
class Reencoding:
    """One row's sequence. Nothing changes before its first masked position, so it starts there."""

    request: int
    tokens: Tensor  # up to and including the row's own
    mask: Tensor
    start: int
    # Per layer, the keys and values so far, while the sequence spans several forward passes.
    carried: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)


Piece = tuple[Reencoding, int, int]  # positions from, to


@dataclass
class _ReencodePass(SidePass):
    caches: Caches
    pieces: Sequence[Piece]

    def attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, out: Tensor
    ) -> None:
        cache = self.caches.of(layer)
        sizes = [end - start for _, start, end in self.pieces]
        tensors = (tensor.split(sizes) for tensor in (query, *cache.rounded(key, value), out))
        for (sequence, start, end), q, k, v, o in zip(self.pieces, *tensors, strict=True):
            at = torch.arange(end, device=q.device)
            if start == sequence.start:
                past = cache.read(cache.locate(sequence.request, at[:start]), k.dtype)
            else:
                past = sequence.carried.pop(layer.layer_name)
            k, v = torch.cat([past[0], k]), torch.cat([past[1], v])
            if end < len(sequence.tokens):
                sequence.carried[layer.layer_name] = k, v

            heads_first = k.transpose(0, 1), v.transpose(0, 1)
            for first in range(0, end - start, _QUERY_TILE):
                tile = slice(first, first + _QUERY_TILE)
                distance = at[start:][tile, None] - at
                earlier = (distance > 0) & (distance < cache.window) & ~sequence.mask[:end]
                visible = earlier | (distance == 0)
                o[tile] = dense_attention(q[tile], *heads_first, visible, cache.scale, cache.sinks)


def reencode(run: Run, caches: Caches, sequences: Sequence[Reencoding]) -> Tensor:
    """What `run` gives, [sequences, D], at the end of each sequence."""
    residuals = []
    for pieces in _pack(sequences, caches.runner.max_num_tokens):
        side = _ReencodePass(caches, pieces)
        input_ids = torch.cat([sequence.tokens[start:end] for sequence, start, end in pieces])
        positions = torch.cat([torch.arange(start, end) for _, start, end in pieces])
        residual = run(side, input_ids, positions.to(input_ids.device))
        parts = residual.split([end - start for _, start, end in pieces])
        for (sequence, _, end), part in zip(pieces, parts, strict=True):
            if end == len(sequence.tokens):
                residuals.append(part[-1].clone())
    return torch.stack(residuals)


def _pack(sequences: Sequence[Reencoding], budget: int) -> Iterator[list[Piece]]:
    """Forward passes of at most `budget` tokens. Only a sequence that is longer is split."""
    pieces: list[Piece] = []
    used = 0
    for sequence in sequences:
        for start in range(sequence.start, len(sequence.tokens), budget):
            end = min(start + budget, len(sequence.tokens))
            if used + end - start > budget:
                yield pieces
                pieces, used = [], 0
            pieces.append((sequence, start, end))
            used += end - start
    yield pieces
