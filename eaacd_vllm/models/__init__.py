"""The model families, and the one interface to their last layer (`final_layer.py`)."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig

    from eaacd_vllm.methods.base import Shape


@dataclass(frozen=True)
class Family:
    """Where a family's decoder layer differs from the usual one in vLLM."""

    gate: str = "gate"  # the MoE block's layer that gives the router's logits
    residual_scale: str | None = None  # the decoder layer's factor on the block's output: ρ
    output_scale: str | None = None  # the block's factor on its routed experts' output
    input_norm: str = "input_layernorm"
    block_norm: str = "post_attention_layernorm"
    final_norm: str = "norm"


_LFM2 = Family(input_norm="operator_norm", block_norm="ffn_norm", final_norm="embedding_norm")
# Any other architecture is taken for a usual one, which the self-check then has to confirm.
FAMILIES = {
    "LlamaMoEForCausalLM": Family(output_scale="score_scale"),
    "GraniteMoeForCausalLM": Family(residual_scale="residual_multiplier"),
    "GptOssForCausalLM": Family(gate="router"),
    "Lfm2ForCausalLM": _LFM2,
    "Lfm2MoeForCausalLM": _LFM2,
}
# Settings that change attention in a way that our kernels do not follow.
_OPAQUE_SETTINGS = {
    "attn_logit_softcapping": "caps its attention scores",
    "attention_chunk_size": "attends in chunks",
    "index_topk": "has sparse attention",
    "num_kv_shared_layers": "shares keys between layers",
}
_READABLE_LAYERS = {"attention", "full_attention", "sliding_attention"}


def family_of(model: "ModelConfig") -> Family:
    return FAMILIES.get(model.architectures[0], Family())


def checkpoint_name(model: "ModelConfig") -> str:
    """The same however it was given: offline, vLLM replaces a hub name by its cache folder."""
    if cached := re.search(r"models--([^/]+)/snapshots/\w+/?$", model.model):
        return cached[1].replace("--", "/")
    return os.path.abspath(model.model) if os.path.isdir(model.model) else model.model


def model_shape(model: "ModelConfig") -> "Shape":
    from eaacd_vllm.methods.base import Shape  # every vLLM process imports this module

    return Shape(
        layers=model.get_total_num_hidden_layers(),
        experts=model.get_num_experts(),
        top_k=model.get_num_experts_per_tok(),
        tied_embeddings=bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
        opaque=next(_why_opaque(model), None),
    )


def _why_opaque(model: "ModelConfig") -> Iterator[str]:
    """From the configuration alone, so that a request is refused before it reaches the engine."""
    text = model.hf_text_config
    if model.is_hybrid or model.is_attention_free:
        yield "has recurrent layers"
    if model.uses_alibi:
        yield "uses ALiBi"
    yield from (why for name, why in _OPAQUE_SETTINGS.items() if getattr(text, name, None))
    for kind in sorted({*(getattr(text, "layer_types", None) or ())} - _READABLE_LAYERS):
        yield f"has {kind} layers"


def register_models() -> None:
    """Teach vLLM the families that it lacks. The model classes are imported only when used."""
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig

    _CONFIG_REGISTRY.setdefault(LlamaMoEConfig.model_type, LlamaMoEConfig)
    ModelRegistry.register_model(
        "LlamaMoEForCausalLM", "eaacd_vllm.models.llama_moe:LlamaMoEForCausalLM"
    )
