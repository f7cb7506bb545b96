"""Attention in PyTorch over keys and values that are out of their pages.

T queries [T, H, S] meet L keys [G, L, S]. `visible` is [T, L], or None if all are. A sink is one
more score of its head, with no value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_SCORES = 2**24  # that are held at once


def dense_weights(
    query: Tensor, keys: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """[G, H / G, T, L], in float32."""
    grouped = query.unflatten(1, (len(keys), -1)).float() * scale
    scores = torch.einsum("tghs,gls->ghtl", grouped, keys.float())
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    total = scores.logsumexp(-1, keepdim=True).logaddexp(sinks.view(len(keys), -1, 1, 1))
    return scores.sub_(total).exp_()


def dense_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """[T, H, the values' size]."""
    if sinks is None and keys.shape == values.shape:
        heads = query.transpose(0, 1)[None], keys[None], values[None]
        out = F.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)
    # PyTorch's kernels know no sinks, and would copy a latent cache for every head.
    out = query.new_empty((*query.shape[:2], values.shape[2]))
    keys, values = keys.float(), values.float()
    rows = max(1, _MOST_SCORES // (query.shape[1] * keys.shape[1]))
    for first in range(0, len(query), rows):
        tile = slice(first, first + rows)
        seen = None if visible is None else visible[tile]
        weights = dense_weights(query[tile], keys, seen, scale, sinks)
        out[tile] = torch.einsum("ghtl,gls->tghs", weights, values).flatten(1, 2)
    return out
