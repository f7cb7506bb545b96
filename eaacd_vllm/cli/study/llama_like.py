"""LLaMA-MoE and DeepSeek-MoE, for which transformers has no class.

Both are LLaMA with another MLP, so no code from a checkpoint needs to be trusted and run.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from eaacd_vllm.errors import UserError
from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig

FAMILIES = ("deepseek", "deepseek_v2", "llama_moe")  # transformers' deepseek_v2 is for MLA only
# From the checkpoints' tensor names to those of `_Block`.
RENAMED = {r"mlp\.gate\.weight$": "mlp.gate.gate_network.weight"} | {
    rf"calculator\.experts\.weight_{part}\.(\d+)$": rf"experts.\1.{part}_proj.weight"
    for part in ("gate", "up", "down")
}
# DeepSeek's settings of which `_Block` implements one value. The last rules out MLA.
_ASSUMED = {"scoring_func": "softmax", "topk_method": "greedy", "qk_nope_head_dim": 0}


def config_of(settings: dict[str, Any]) -> LlamaConfig:
    foreign = ("model_type", "architectures", "auto_map")
    own = {key: value for key, value in settings.items() if key not in foreign}
    if settings["model_type"] == "llama_moe":
        config = LlamaMoEConfig.from_dict(own)
        config.check_supported()
        return config
    for key, value in _ASSUMED.items():
        if own.get(key, value) != value:
            raise UserError(f"The studies support {key}={value!r}, not {own[key]!r}.")
    return LlamaConfig.from_dict(own)


class LlamaLike(LlamaForCausalLM):
    _keys_to_ignore_on_load_unexpected = [r"\.weight_noise\."]  # used in training only

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        every = getattr(config, "moe_layer_freq", 1)
        for index, layer in enumerate(self.model.layers):
            if isinstance(config, LlamaMoEConfig):
                scale = config.score_scale(index)
                gate = _Router(config.build_router(), config.num_selects, True, scale)
                layer.mlp = _Block(config, gate, config.expert_sizes(index))
            elif index % every == 0 and index >= config.first_k_dense_replace:
                layer.mlp = _deepseek_block(config)


def _deepseek_block(config: Any) -> nn.Module:
    count, size = config.n_routed_experts, config.moe_intermediate_size
    network = nn.Linear(config.hidden_size, count, bias=False)
    scale = getattr(config, "routed_scaling_factor", 1.0)
    gate = _Router(network, config.num_experts_per_tok, config.norm_topk_prob, scale)
    return _Block(config, gate, [size] * count, size * (config.n_shared_experts or 0))


class _Router(nn.Module):
    def __init__(self, network: nn.Module, top_k: int, renormalise: bool, scale: float) -> None:
        super().__init__()
        self.gate_network = network
        self.top_k, self.renormalise, self.scale = top_k, renormalise, scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.gate_network(x)  # [T, K]
        weights, experts = logits.float().softmax(-1).topk(self.top_k)  # [T, k]
        if self.renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, (weights * self.scale).to(logits.dtype), experts


class _Block(nn.Module):
    def __init__(self, config: Any, gate: _Router, sizes: list[int], shared_size: int = 0) -> None:
        def mlp(size: int) -> nn.Module:
            narrow = copy.copy(config)
            narrow.intermediate_size = size
            return LlamaMLP(narrow)

        super().__init__()
        self.gate, self.experts = gate, nn.ModuleList(map(mlp, sizes))
        self.shared_experts = mlp(shared_size) if shared_size else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        _, weights, experts = self.gate(rows)
        mixed = torch.zeros_like(rows) if self.shared_experts is None else self.shared_experts(rows)
        for expert in experts.unique().tolist():
            row, slot = torch.where(experts == expert)
            mixed.index_add_(0, row, weights[row, slot, None] * self.experts[expert](rows[row]))
        return mixed.view_as(x)
