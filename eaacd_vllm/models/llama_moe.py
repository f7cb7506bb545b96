"""LLaMA-MoE (Zhu et al., 2024) for vLLM: LLaMA with each MLP split into routed experts."""

import math
import re
from collections.abc import Iterable, Iterator

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.utils import extract_layer_index

from eaacd_vllm.errors import UserError
from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig

_ALIGNMENT = 32  # of each rank's share of an expert, for the fused kernels
_EXPERT_WEIGHT = re.compile(r"(.*\.mlp)\.calculator\.experts\.weight_(gate|up|down)\.(\d+)")
# Not `gate_proj` and `up_proj`, which LLaMA's loader would fuse as a dense MLP's.
_EXPERT_PARTS = {"gate": "w1", "down": "w2", "up": "w3"}
_UNUSED = ("mlp.gate.weight_noise.weight", "rotary_emb.inv_freq")  # training noise; a cache


def fused_size(config: LlamaMoEConfig, layer: int, ranks: int) -> int:
    """One width for a layer's uneven experts. Padding SwiGLU with zeros is exact."""
    step = _ALIGNMENT * ranks
    return math.ceil(max(config.expert_sizes(layer)) / step) * step


class LlamaMoERouter(nn.Module):
    def __init__(self, config: LlamaMoEConfig) -> None:
        super().__init__()
        self.gate_network = config.build_router()

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.gate_network(x), None  # as vLLM's gates do, whose second value is a bias


class LlamaMoEBlock(nn.Module):
    def __init__(self, vllm_config: VllmConfig, config: LlamaMoEConfig, prefix: str) -> None:
        super().__init__()
        layer = extract_layer_index(prefix)
        ranks = vllm_config.parallel_config.tensor_parallel_size
        self.score_scale = config.score_scale(layer)
        self.gate = LlamaMoERouter(config)
        self.experts = FusedMoEFactory(
            num_experts=config.num_experts,
            top_k=config.num_selects,
            hidden_size=config.hidden_size,
            intermediate_size=fused_size(config, layer, ranks),
            renormalize=True,  # the same as a softmax over the top k
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
            ckpt_names=("w1", "w2", "w3"),
        )

    def forward(self, x: Tensor) -> Tensor:
        router_logits, _ = self.gate(x)
        return self.experts(x, router_logits) * self.score_scale


class LlamaMoEDecoderLayer(LlamaDecoderLayer):
    """LLaMA's forward pass. Its constructor is skipped, since it would allocate the dense MLP."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        nn.Module.__init__(self)
        config = vllm_config.model_config.hf_config
        self.hidden_size = config.hidden_size
        self.self_attn = LlamaAttention(
            config,
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            max_position_embeddings=config.max_position_embeddings,
            quant_config=vllm_config.quant_config,
            bias=config.attention_bias,
            bias_o_proj=config.attention_bias,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.self_attn",
        )
        self.mlp = LlamaMoEBlock(vllm_config, config, f"{prefix}.mlp")
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)


class LlamaMoEForCausalLM(LlamaForCausalLM):
    supports_lora = False
    packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if not isinstance(config, LlamaMoEConfig):
            raise UserError("Serve LLaMA-MoE without --trust-remote-code.")
        config.check_supported()
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=LlamaMoEDecoderLayer)
        self.ranks = vllm_config.parallel_config.tensor_parallel_size

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(self._renamed(weights))

    def _renamed(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        missing = self.config.moe_tensor_names()
        for name, weight in weights:
            missing.discard(name)
            if name.endswith(_UNUSED):
                continue
            if match := _EXPERT_WEIGHT.fullmatch(name):
                block, part, expert = match.groups()
                size = fused_size(self.config, extract_layer_index(block), self.ranks)
                if part == "down":
                    weight = F.pad(weight, (0, size - weight.shape[1]))
                else:
                    weight = F.pad(weight, (0, 0, 0, size - weight.shape[0]))
                name = f"{block}.experts.{expert}.{_EXPERT_PARTS[part]}.weight"
            yield name, weight
        if missing:  # vLLM would serve with whatever memory these were given
            raise UserError(f"The checkpoint lacks {min(missing)} ({len(missing)} tensors in all).")
