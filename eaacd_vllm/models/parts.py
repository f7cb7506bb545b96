"""Finds a loaded model's parts, each only when a method needs it."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models import supports_multimodal
from vllm.model_executor.models.utils import PPMissingLayer

from eaacd_vllm.errors import UserError
from eaacd_vllm.models import Family

_ONE_PLUS_WEIGHT = {"GemmaRMSNorm", "Qwen3_5RMSNorm"}
LORA_ADVICE = (
    "name the modules that your adapters change, as in --lora-target-modules qkv_proj o_proj"
)


class Parts:
    def __init__(self, module: Any, family: Family) -> None:
        self.family = family
        self.text = module.get_language_model() if supports_multimodal(module) else module

    def input_norm(self, layer: int) -> nn.Module:
        if isinstance(self._layers[layer], PPMissingLayer):
            raise UserError(
                f"A probe reads layer {layer}, which is not on the pipeline's last stage; use "
                "fewer stages, or give the last one more layers with VLLM_PP_LAYER_PARTITION."
            )
        return self._find(self._layers[layer], self.family.input_norm)

    @property
    def last_layer(self) -> nn.Module:
        return self._layers[-1]

    @property
    def block(self) -> Any:
        """The last layer's mixture of experts."""
        for child in self.last_layer.children():
            if is_adapted(getattr(child, "experts", None)):
                raise UserError(f"Contrasted experts cannot have adapters; {LORA_ADVICE}.")
            if isinstance(getattr(child, "experts", None), MoERunner):
                return child
        raise UserError(
            "Contrasting experts needs a model whose last layer is a mixture of experts; "
            "offer only methods that need no experts."
        )

    @property
    def gate(self) -> nn.Module:
        held = self.block.experts.gate
        return self._find(self.block, self.family.gate) if held is None else held

    @property
    def block_norm(self) -> Any:
        return self._find(self.last_layer, self.family.block_norm)

    @property
    def final_norm(self) -> Any:
        """None if it is not where the family has it."""
        return getattr(getattr(self.text, "model", None), self.family.final_norm, None)

    @property
    def _layers(self) -> nn.ModuleList:
        return self._find(self.text, "model.layers")

    def _find(self, owner: nn.Module, path: str) -> Any:
        try:
            return attrgetter(path)(owner)
        except AttributeError:
            raise UserError(
                f"Cannot read this model's layers: {type(owner).__name__} has no {path}; "
                "offer only cad, cd or temper, without risk_layers or a risk model's probe."
            ) from None


def rms_gains(norm: Any) -> Tensor | None:
    """γ, if `norm` computes γ ∘ x / rms(x)."""
    if _ONE_PLUS_WEIGHT & {kind.__name__ for kind in type(norm).__mro__}:
        return norm.weight.float() + 1
    return norm.weight if isinstance(norm, RMSNorm) else None


def is_adapted(layer: Any) -> bool:
    """Whether vLLM has wrapped the layer so that adapters may change it."""
    return hasattr(layer, "base_layer")
