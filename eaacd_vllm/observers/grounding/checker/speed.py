"""Two exact rewrites, which together make DeBERTa about four times as fast on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn


def default_dtype(device: torch.device) -> str:
    is_fast = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_fast else "float32"


def quickened(model: Any) -> Any:
    config = model.config
    if (
        config.model_type == "deberta-v2"
        and getattr(config, "share_att_key", False)
        and config.relative_attention
        and set(config.pos_att_type or ()) == {"c2p", "p2c"}
    ):
        encoder = model.deberta.encoder
        for layer in encoder.layer:
            layer.attention.self = _Attention(layer.attention.self, encoder.get_rel_embedding())
    if model.device.type == "cpu" and torch.backends.mkldnn.is_available():
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.Linear:
                    setattr(parent, name, _PackedLinear(child))
    return model


class _PackedLinear(nn.Module):
    """Through oneDNN. PyTorch's default in float32, MKL, is a third as fast on AMD's CPUs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 128)
        self._bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self._bias, "none", [], "")


class _Attention(nn.Module):
    """DeBERTa's attention. transformers projects all 512 relative positions in every call. This
    projects them once, and multiplies only by those that the text is long enough to have."""

    def __init__(self, original: Any, positions: Tensor) -> None:
        super().__init__()
        self.query = original.query_proj
        self.key = original.key_proj
        self.value = original.value_proj
        self._heads, self._span = original.num_attention_heads, original.pos_ebd_size
        self._scale = (3 * original.attention_head_size) ** -0.5
        self._queries = self._by_head(self.query(positions[None])).contiguous()
        self._keys = self._by_head(self.key(positions[None])).contiguous()

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self._heads, -1)).transpose(1, 2)  # [pairs, heads, tokens, size]

    def forward(
        self, states: Tensor, mask: Tensor, *_: Any, relative_pos: Tensor, **__: Any
    ) -> tuple[Tensor, None]:
        query, key, value = (self._by_head(f(states)) for f in (self.query, self.key, self.value))
        reach = min(states.shape[1], self._span)
        near = slice(self._span - reach, self._span + reach)
        places = (relative_pos + reach).clamp(0, 2 * reach - 1).expand(*query.shape[:3], -1)
        to_position = (query @ self._keys[:, :, near].mT).gather(-1, places)
        from_position = (key @ self._queries[:, :, near].mT).gather(-1, places.mT).mT
        bias = ((to_position + from_position) * self._scale).masked_fill(mask[:, :, :1] == 0, -1e4)
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, bias, scale=self._scale
        )
        return mixed.transpose(1, 2).flatten(2), None
