"""The model families, and the one interface to their last layer (`final_layer.py`)."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig

    from eaacd_vllm.methods.base import Shape


@dataclass(frozen=True)
class Family:
    """Where a family's decoder layer differs from the usual one in vLLM."""

    name: str
    block: str = "mlp"  # the decoder layer's MoE block
    gate: str = "gate"  # the block's layer that gives the router's logits
    residual_scale: str | None = None  # the decoder layer's factor on the block's output: ρ
    output_scale: str | None = None  # the block's factor on its routed experts' output


FAMILIES = {
    "Qwen2MoeForCausalLM": Family("Qwen1.5-MoE"),
    "Qwen3MoeForCausalLM": Family("Qwen3-MoE"),
    "LlamaMoEForCausalLM": Family("LLaMA-MoE", output_scale="score_scale"),
    "GraniteMoeForCausalLM": Family(
        "Granite MoE", "block_sparse_moe", residual_scale="residual_multiplier"
    ),
    "MixtralForCausalLM": Family("Mixtral", "block_sparse_moe"),
    "OlmoeForCausalLM": Family("OLMoE"),
    "DeepseekForCausalLM": Family("DeepSeek-MoE"),
    "DeepseekV2ForCausalLM": Family("DeepSeek-V2"),
    "DeepseekV3ForCausalLM": Family("DeepSeek-V3, Kimi-K2"),
    "Glm4MoeForCausalLM": Family("GLM-4.5 to 4.7"),
    "MiniMaxM2ForCausalLM": Family("MiniMax-M2", "block_sparse_moe"),
    "GptOssForCausalLM": Family("gpt-oss", gate="router"),
}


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
        top_k=model.hf_text_config.num_experts_per_tok,
        tied_embeddings=bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
    )


def register_models() -> None:
    """Teach vLLM the families that it lacks. The model classes are imported only when used."""
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig

    _CONFIG_REGISTRY.setdefault(LlamaMoEConfig.model_type, LlamaMoEConfig)
    ModelRegistry.register_model(
        "LlamaMoEForCausalLM", "eaacd_vllm.models.llama_moe:LlamaMoEForCausalLM"
    )
