"""The served model, with what the methods need around it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from eaacd_vllm.declarations import Declaration
from eaacd_vllm.engine.adapters import Adapters
from eaacd_vllm.engine.passage_marks import PassageMarks
from eaacd_vllm.engine.side_passes.kv import check_attention
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.engine.taps import (
    FINAL,
    AttentionLayer,
    Reached,
    SidePass,
    Taps,
    attention_layers,
    tap_fused_all_reduces,
)
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.models import family_of, model_shape
from eaacd_vllm.models.final_layer import FinalLayer, lm_head
from eaacd_vllm.models.parts import Parts

# These compile KV writes or quantisation into attention, where a side pass cannot divert them.
_ATTENTION_FUSIONS = (
    "fuse_attn_quant",
    "fuse_rope_kvcache",
    "fuse_qk_norm_rope_kvcache",
    "fuse_rope_kvcache_cat_mla",
)
_NO_TAPS = "offer only cad, cd or temper, without risk_layers or a fitted probe"
_STALE_COMPILATION = (
    "The compiled model skips eaacd-vllm's taps; set VLLM_DISABLE_COMPILE_CACHE=1, "
    "or pass -cc.mode=0."
)


class TappedModel:
    """Has the taps and the pieces that the `declared` methods need, and no others."""

    def __init__(
        self, runner: Runner, declared: Sequence[Declaration], residual_layers: Iterable[int]
    ) -> None:
        self.config = runner.vllm_config
        self.module = runner.get_model()
        self.max_tokens = runner.max_num_tokens
        self.parts = parts = Parts(self.module, family_of(self.config.model_config))
        reader = next((d.name for d in declared if not d.logits_only), None)
        self.head = lm_head(parts.text, self.config.model_config, reader)
        self.adapters = Adapters(runner, self.head.is_linear)
        self._connector = lambda: runner.kv_connector  # which vLLM sets later
        self._takes_embeddings = runner.uses_inputs_embeds
        # [kinds, tokens], in a model that places an image's tokens on several axes.
        self.rotary_positions = getattr(
            getattr(runner.model_state, "rope_state", None), "positions", None
        )
        self.attention = []  # stays empty unless a method reads it, and can
        wanted = any(d.attention or d.shadow or d.has_weak_model for d in declared)
        if wanted and not model_shape(self.config.model_config).opaque:
            self.attention = _readable_attention(parts.text)

        norms = {layer: parts.input_norm(layer) for layer in residual_layers}
        self.uses_experts = any(d.experts for d in declared)
        if self.uses_experts:
            self.final_layer = FinalLayer(parts, self.max_tokens)
            self.head.factor  # noqa: B018  Built now, while vLLM is still counting memory.
            norms[FINAL] = parts.block_norm
        if any(d.passage for d in declared):
            self.passage_marks = PassageMarks(
                runner.max_num_reqs, runner.max_model_len, runner.device
            )
        query = any(d.attention for d in declared)
        self.taps = Taps(norms, self.attention, query, self.max_tokens, self.head.weight)
        if norms:
            tap_fused_all_reduces(parts.last_layer)

        passes = self.config.compilation_config.pass_config
        fuses = any(getattr(passes, name) for name in _ATTENTION_FUSIONS)
        # A compiled multimodal model takes the strides of vLLM's own buffers for granted.
        self.can_run_compiled = not (fuses or self.config.model_config.is_multimodal_model)
        self._no_padding = torch.zeros(self.max_tokens, dtype=torch.bool, device=runner.device)

    def experts(self, residual: Tensor) -> Experts:
        self.adapters.resize(len(residual))
        with uncompiled(None, self.config):
            return self.final_layer.experts(residual)

    def final_hidden(self, side: SidePass, input_ids: Tensor, positions: Tensor) -> Tensor:
        """A side pass, through the compiled model where there is one."""
        if self.can_run_compiled:
            padding = self._no_padding[: len(input_ids)]
            context = set_forward_context(side, self.config, len(input_ids), is_padding=padding)
        else:
            context = uncompiled(side, self.config)
        self.adapters.resize(len(input_ids))
        # It has no slot mapping, so vLLM writes nothing to the KV cache.
        with context, self._without_connector():
            return forward(self.module, input_ids, positions, self._embedded(input_ids))

    def _embedded(self, input_ids: Tensor) -> Tensor | None:
        if not self._takes_embeddings:
            return None
        # An image's placeholder may have an id beyond the vocabulary.
        return self.module.embed_input_ids(input_ids.clamp(max=self.head.vocab - 1))

    @contextmanager
    def _without_connector(self) -> Iterator[None]:
        """Else each attention layer would have a KV connector load and save its blocks again."""
        connector = self._connector()
        was_disabled = getattr(connector, "_disabled", True)
        connector.set_disabled(True)
        try:
            yield
        finally:
            connector.set_disabled(was_disabled)

    def final_residual(self, side: SidePass, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The same, up to the last MoE block."""
        side.stops_at_final = True
        try:
            self.final_hidden(side, input_ids, positions)
        except Reached as reached:
            return reached.args[0]
        raise self.skipped_taps()

    def check_taps(self, tokens: int) -> None:
        """After a step of this many tokens, which followed `Taps.mark_unwritten`."""
        if not (written := self.taps.rows_written(tokens)):
            raise self.skipped_taps()
        if written < tokens:
            advice = "set VLLM_RESIDUAL_SP_MIN_TOKENS=0, turn off any other sequence parallelism"
            if self.config.parallel_config.use_sequence_parallel_moe:
                advice = "remove --enable-expert-parallel or --data-parallel-size"
            raise UserError(
                f"eaacd-vllm's taps got only {written:,} of a step's {tokens:,} tokens, as happens "
                f"when vLLM divides the residual stream between ranks; {advice}, or {_NO_TAPS}."
            )

    def skipped_taps(self) -> UserError:
        cause = (
            "This model fuses a norm layer into another kernel, so it skips eaacd-vllm's taps; "
            f"{_NO_TAPS}."
        )
        is_compiled = any(
            getattr(m, "do_not_compile", True) is False for m in self.module.modules()
        )
        return UserError(_STALE_COMPILATION if is_compiled else cause)


def _readable_attention(module: nn.Module) -> list[AttentionLayer]:
    """The self-check's short prompts could miss what another kind of layer does to a long one."""
    for layer in module.modules():
        known = type(layer) in (Attention, MLAAttention)
        shares_keys = getattr(layer, "kv_sharing_target_layer_name", None)
        if isinstance(layer, AttentionLayerBase) and (shares_keys or not known):
            raise UserError(
                f"--decoding cannot read this model's {type(layer).__name__}; "
                "offer only methods with no shadow and no second model."
            )
    layers = attention_layers(module)
    for layer in layers:
        check_attention(layer)
    return layers


def forward(
    module: nn.Module, input_ids: Tensor, positions: Tensor, embeddings: Tensor | None = None
) -> Tensor:
    """With the runner's own arguments, which a compiled model takes for granted."""
    needs_ids = embeddings is None or requires_raw_input_tokens(module)
    hidden = module(
        input_ids=input_ids if needs_ids else None,
        positions=positions.long(),
        inputs_embeds=embeddings,
        intermediate_tensors=None,
    )
    return hidden[0] if isinstance(hidden, tuple) else hidden  # EAGLE3 has it return more


@contextmanager
def uncompiled(side: SidePass | None, config: VllmConfig) -> Iterator[None]:
    with set_forward_context(side, config, skip_compiled=True):
        get_forward_context().all_moe_layers = None  # else the next block is taken for layer 0
        yield
