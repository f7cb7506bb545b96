"""Gets activations out of a model that may be compiled and replayed from CUDA graphs.

The main pass copies them to fixed buffers. A side pass (a shadow, or a weak model) puts itself
where vLLM keeps attention metadata: the taps then leave the buffers alone, and it attends.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op

from eaacd_kernels import fp8
from eaacd_vllm.upstream.patching import patch

AttentionLayer: TypeAlias = Attention | MLAAttention

FINAL = -1  # the stream after the last layer's attention; other streams are numbered by layer
_UNWRITTEN = 12288.0  # exact in every dtype
_MARKED = 8  # columns that hold it, since one activation could equal it by chance

# A global, as vLLM's KV caches are to its ops: a buffer passed as an argument would become an
# input of the compiled graph, which may copy all of it on every step.
_streams: dict[int, Tensor] = {}


class SidePass:
    """One more run of a model, beside the main one."""

    stops_at_final = False  # whether to raise `Reached` instead of running the last MoE block

    def attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, out: Tensor
    ) -> None:
        raise NotImplementedError


class Reached(Exception):
    """Carries the `FINAL` stream out of a forward pass, compiled or not, and so ends it."""


def _tap(x: Tensor, stream: int) -> None:
    rows = x.reshape(-1, x.shape[-1])
    side = get_forward_context().attn_metadata
    if not isinstance(side, SidePass):
        _streams[stream][: len(rows)].copy_(rows)
    elif stream == FINAL and side.stops_at_final:
        raise Reached(rows)


# Declared to change x, which keeps compilers from dropping it or moving it past x's next writer.
direct_register_custom_op(
    "eaacd_tap", _tap, mutates_args=["x"], dispatch_key=current_platform.dispatch_key
)


def attention_layers(model: nn.Module) -> list[AttentionLayer]:
    return [module for module in model.modules() if isinstance(module, AttentionLayer)]


def divert_attention(layer: AttentionLayer, query_buffer: Tensor | None = None) -> None:
    """vLLM looks this method up at run time, inside an op that compilers do not open."""

    def divert_attention_call(forward: Any, *args: Any, output: Tensor, **kwargs: Any) -> Any:
        _, query, key, value, _, metadata = args
        # With an FP8 cache, some backends have vLLM round the query too.
        plain = functools.partial(fp8.decode, query, layer.act_dtype, layer._q_scale_float)
        if isinstance(metadata, SidePass):
            return metadata.attend(layer, plain(), key, value, output)
        if query_buffer is not None:
            query_buffer[: len(query)].copy_(plain())
        return forward(*args, output=output, **kwargs)

    def divert_latent_attention_call(
        forward: Any, *args: Any, output: Tensor, **kwargs: Any
    ) -> Any:
        query, latent, rotary, _, metadata = args
        if isinstance(metadata, SidePass):
            return _attend_latent(metadata, layer, query, latent, rotary, output)
        if query_buffer is not None:
            query_buffer[: len(query)].copy_(query)
        return forward(*args, output=output, **kwargs)

    if isinstance(layer, MLAAttention):
        patch(divert_latent_attention_call, on=layer)
    else:
        patch(divert_attention_call, on=layer.impl)


def _attend_latent(
    side: SidePass, layer: MLAAttention, query: Tensor, latent: Tensor, rotary: Tensor, out: Tensor
) -> None:
    """As attention with one KV head, the latent: each head's projections move out of the sum."""
    key, rank = torch.cat([latent[:, None], rotary], -1), layer.kv_lora_rank
    mixed = query.new_empty((*query.shape[:2], rank))
    side.attend(layer, cache_query(layer, query), key, key[..., :rank], mixed)
    torch.bmm(mixed.transpose(0, 1), layer.W_UV, out=out.view(*query.shape[:2], -1).transpose(0, 1))


def cache_query(layer: AttentionLayer, query: Tensor) -> Tensor:
    """What scores the layer's cache as `query` scores its keys, which may be made of a latent."""
    if not isinstance(layer, MLAAttention):
        return query
    content, rotary = query.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    return torch.cat([torch.bmm(content.transpose(0, 1), layer.W_UK_T).transpose(0, 1), rotary], -1)


def _query_size(layer: AttentionLayer) -> int:
    return layer.qk_head_dim if isinstance(layer, MLAAttention) else layer.head_size


class Taps:
    """Install before the first forward pass: a compiled model never looks at its hooks again."""

    def __init__(
        self,
        norms: Mapping[int, nn.Module],
        attention: Sequence[AttentionLayer],
        query: bool,
        max_tokens: int,
        like: Tensor,
    ) -> None:
        """Taps the stream that enters each of `norms`. `like` is [..., D], on their device."""
        self.streams = {stream: like.new_zeros(max_tokens, like.shape[-1]) for stream in norms}
        _streams.clear()
        _streams.update(self.streams)
        for stream, norm in norms.items():
            _tap_norm(norm, stream)

        self._buffers = [*self.streams.values()]
        for layer in attention:
            tapped = query and layer is attention[-1]
            if tapped:
                self.query = like.new_zeros(max_tokens, layer.num_heads, _query_size(layer))
                self._buffers.append(self.query)
            divert_attention(layer, self.query if tapped else None)

    def mark_unwritten(self) -> None:
        """Puts a marker in every row, so that `rows_written` shows what the next step missed."""
        for buffer in self._buffers:
            buffer.flatten(1)[:, :_MARKED] = _UNWRITTEN

    def rows_written(self, tokens: int) -> int:
        """Of the first `tokens` rows, in the buffer that got the fewest."""
        marks = (buffer.flatten(1)[:tokens, :_MARKED] for buffer in self._buffers)
        return min((int((mark != _UNWRITTEN).any(1).sum()) for mark in marks), default=tokens)


def _tap_norm(norm: Any, stream: int) -> None:
    def tap_fused_norm(forward_fused: Any, *args: Any, **kwargs: Any) -> Any:
        """Qwen3.5 calls its norms this way on NVIDIA's GPUs, past any hook."""
        *_, residual = output = forward_fused(*args, **kwargs)
        torch.ops.vllm.eaacd_tap(residual, stream)
        return output

    norm.register_forward_hook(_ResidualHook(stream))
    norm.eaacd_stream = stream
    if hasattr(norm, "forward_fused"):
        patch(tap_fused_norm, on=norm)


def tap_fused_all_reduces(layer: nn.Module) -> None:
    """Some decoder layers hand a norm's weight to a fused all-reduce, and never call the norm."""
    if hasattr(module := sys.modules[type(layer).__module__], "fused_allreduce_rms_norm"):
        patch(tap_fused_all_reduce, on=module)


def tap_fused_all_reduce(fused: Any, x: Tensor, residual: Tensor | None, norm: Any) -> Any:
    normed, total = fused(x, residual, norm)
    if hasattr(norm, "eaacd_stream"):
        torch.ops.vllm.eaacd_tap(total, norm.eaacd_stream)
    return normed, total


class _ResidualHook:
    def __init__(self, stream: int) -> None:
        self.stream = stream

    def __call__(self, norm: nn.Module, args: tuple[Tensor, ...], output: Any) -> None:
        # A fused norm adds the residual itself, and returns the sum second.
        torch.ops.vllm.eaacd_tap(output[1] if isinstance(output, tuple) else args[0], self.stream)
