"""LLaMA-MoE's configuration, so that the server and the studies need no remote code."""

from typing import Any

from torch import nn
from transformers import LlamaConfig

from eaacd_vllm.errors import UserError

# The published checkpoints all use these. Other values select code that we do not have.
_REQUIRED = {
    "gate_type": "TopKBalancedNoisyGate",
    "calculator_type": "UniversalCalculator",
    "gate_use_softmax": True,
    "multiply_gate_scores": True,
    "add_weight_norm": False,
    "hidden_act": "silu",
}


class LlamaMoEConfig(LlamaConfig):
    """LLaMA's fields, and the checkpoint's own as plain attributes.

    `intermediate_size` is the sum over experts, and `size_experts[layer][expert]` its split.
    """

    model_type = "llama_moe"
    num_experts: int = 16
    num_selects: int = 4
    gate_network: str = "mlp"
    size_experts: Any = None
    score_scale_factor: Any = 1.0

    @property
    def num_experts_per_tok(self) -> int:
        return self.num_selects

    def expert_sizes(self, layer: int) -> list[int]:
        sizes = self.size_experts
        if not sizes:
            return [self.intermediate_size // self.num_experts] * self.num_experts
        return sizes[layer] if isinstance(sizes[0], list) else sizes

    def score_scale(self, layer: int) -> float:
        scale = self.score_scale_factor
        return float(scale[layer] if isinstance(scale, list) else scale)

    def build_router(self) -> nn.Module:
        """The checkpoint's `gate_network`: linear, tanh, linear; or a single linear layer."""
        count = self.num_experts
        first = nn.Linear(self.hidden_size, count, bias=False)
        if self.gate_network == "linear":
            return first
        return nn.Sequential(first, nn.Tanh(), nn.Linear(count, count, bias=False))

    def moe_tensor_names(self) -> set[str]:
        """What a checkpoint must hold for the MoE blocks."""
        routers = ("0.weight", "2.weight") if self.gate_network == "mlp" else ("weight",)
        names = [f"gate.gate_network.{router}" for router in routers] + [
            f"calculator.experts.weight_{part}.{expert}"
            for part in ("gate", "up", "down")
            for expert in range(self.num_experts)
        ]
        layers = range(self.num_hidden_layers)
        return {f"model.layers.{layer}.mlp.{name}" for layer in layers for name in names}

    def check_supported(self) -> None:
        for key, required in _REQUIRED.items():
            if (value := getattr(self, key, required)) != required:
                raise UserError(f"LLaMA-MoE is supported with {key}={required}, not {value}.")
        if self.gate_network not in ("mlp", "linear"):
            raise UserError(f"LLaMA-MoE's gate_network is mlp or linear, not {self.gate_network}.")
