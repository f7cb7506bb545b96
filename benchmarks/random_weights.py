"""`--load-format random`: weights under which EAACD has real work to do.

vLLM's dummy weights are so small that attention is uniform and every expert has the same logits.
These keep activations at unit scale, so attention is peaked and masks are not empty.
"""

import os

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class Register:
    """Pass as `--worker-extension-cls`, which makes each worker import this module."""


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.data.fill_("norm" in name)
            elif "embed_tokens" in name:
                weight.data.normal_()
            else:
                weight.data.normal_(
                    std=(1.2 if "qkv_proj" in name else 1) / weight.shape[-1] ** 0.5
                )
        # A direction common to all tokens leaves the softmax alone and spreads the experts' norms,
        # as in a trained head. The wider they spread, the fewer rows need entropies.
        head = model.lm_head.weight.data
        spread = float(os.environ["EAACD_BENCHMARK_SPREAD"])
        head += torch.randn_like(head[0]) * spread / head.shape[1] ** 0.5
