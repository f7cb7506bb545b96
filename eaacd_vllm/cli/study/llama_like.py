"""LLaMA-MoE and DeepSeek-MoE, for which transformers has no class.

Both are LLaMA with another MLP, so no code from a checkpoint needs to be trusted and run.
Attribute names follow the checkpoints' tensor names.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from eaacd_vllm.errors import UserError
from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig

Routed = tuple[Tensor, Tensor, Tensor]  # logits [T, K], weights [T, k], experts [T, k]


def _route(logits: Tensor, top_k: int, renormalise: bool, scale: float) -> Routed:
    weights, experts = logits.float().softmax(-1).topk(top_k)
    if renormalise:
        weights = weights / weights.sum(-1, keepdim=True)
    return logits, (weights * scale).to(logits.dtype), experts


def _mix(x: Tensor, gate: nn.Module, run_expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    rows = x.flatten(0, -2)
    _, weights, experts = gate(rows)
    mixed = torch.zeros_like(rows)
    for expert in experts.unique().tolist():
        row, slot = torch.where(experts == expert)
        mixed.index_add_(0, row, weights[row, slot, None] * run_expert(expert, rows[row]))
    return mixed.view_as(x)


class _LlamaMoeGate(nn.Module):
    def __init__(self, config: LlamaMoEConfig, layer: int) -> None:
        super().__init__()
        self.gate_network = config.build_router()
        self.top_k, self.scale = config.num_selects, config.score_scale(layer)

    def forward(self, x: Tensor) -> Routed:
        return _route(self.gate_network(x), self.top_k, True, self.scale)


class _LlamaMoeExperts(nn.Module):
    def __init__(self, config: LlamaMoEConfig, layer: int) -> None:
        super().__init__()
        sizes, width = config.expert_sizes(layer), config.hidden_size
        self.weight_gate = nn.ParameterList(torch.empty(size, width) for size in sizes)
        self.weight_up = nn.ParameterList(torch.empty(size, width) for size in sizes)
        self.weight_down = nn.ParameterList(torch.empty(width, size) for size in sizes)

    def forward(self, expert: int, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.weight_gate[expert]), F.linear(x, self.weight_up[expert])
        return F.linear(F.silu(gate) * up, self.weight_down[expert])


class _LlamaMoeBlock(nn.Module):
    def __init__(self, config: LlamaMoEConfig, layer: int) -> None:
        super().__init__()
        self.gate = _LlamaMoeGate(config, layer)
        self.calculator = nn.ModuleDict({"experts": _LlamaMoeExperts(config, layer)})

    def forward(self, x: Tensor) -> Tensor:
        return _mix(x, self.gate, self.calculator["experts"])


class _DeepseekGate(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.top_k = config.num_experts_per_tok
        self.renormalise = config.norm_topk_prob
        self.scale = getattr(config, "routed_scaling_factor", 1.0)

    def forward(self, x: Tensor) -> Routed:
        return _route(F.linear(x, self.weight), self.top_k, self.renormalise, self.scale)


class _DeepseekBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        def mlp(experts: int) -> nn.Module:
            narrow = copy.copy(config)
            narrow.intermediate_size = experts * config.moe_intermediate_size
            return LlamaMLP(narrow)

        super().__init__()
        self.gate = _DeepseekGate(config)
        self.experts = nn.ModuleList(mlp(1) for _ in range(config.n_routed_experts))
        self.shared_experts = mlp(config.n_shared_experts) if config.n_shared_experts else None

    def forward(self, x: Tensor) -> Tensor:
        mixed = _mix(x, self.gate, lambda expert, rows: self.experts[expert](rows))
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x)


def _own(settings: dict[str, Any]) -> dict[str, Any]:
    foreign = ("model_type", "architectures", "auto_map")
    return {key: value for key, value in settings.items() if key not in foreign}


class LlamaMoe(LlamaForCausalLM):
    _keys_to_ignore_on_load_unexpected = [r"\.weight_noise\."]  # used in training only

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            layer.mlp = _LlamaMoeBlock(config, index)

    @staticmethod
    def config_from(settings: dict[str, Any]) -> Any:
        config = LlamaMoEConfig.from_dict(_own(settings))
        config.check_supported()
        return config


class DeepseekMoe(LlamaForCausalLM):
    assumes = {  # the settings that this class implements one value of
        "scoring_func": "softmax",
        "topk_method": "greedy",
        "qk_nope_head_dim": 0,  # no MLA
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            sparse = index % getattr(config, "moe_layer_freq", 1) == 0
            if sparse and index >= config.first_k_dense_replace:
                layer.mlp = _DeepseekBlock(config)

    @classmethod
    def config_from(cls, settings: dict[str, Any]) -> Any:
        for key, value in cls.assumes.items():
            if settings.get(key, value) != value:
                raise UserError(f"The studies support {key}={value!r}, not {settings[key]!r}.")
        return LlamaConfig.from_dict(_own(settings))
