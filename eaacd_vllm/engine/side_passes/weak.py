"""A method's second model, whose KV cache persists from step to step.

Each of its attention layers has a twin that never runs, but is registered with vLLM and so gets
pages in the same blocks as the main model. Accounting, freeing and preemption need nothing more.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from eaacd_kernels import masked_attention
from eaacd_vllm.declarations import Declaration
from eaacd_vllm.engine.model import TappedModel, forward, uncompiled
from eaacd_vllm.engine.side_passes.kv import Caches, check_attention
from eaacd_vllm.engine.taps import AttentionLayer, SidePass, attention_layers, divert_attention
from eaacd_vllm.errors import UserError
from eaacd_vllm.models.amateur import load_amateur
from eaacd_vllm.models.moe_kernels import check_routable
from eaacd_vllm.options import ServerOptions
from eaacd_vllm.upstream.patching import patch


@dataclass
class WeakPass(SidePass):
    caches: Caches
    twins: dict[str, AttentionLayer]  # by the name of the layer that each one caches for
    requests: Tensor
    positions: Tensor
    ranks: Tensor  # the weak routing's expert for each token, from 1

    def attend(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, out: Tensor
    ) -> None:
        cache = self.caches.of(self.twins[layer.layer_name])
        cache.write(cache.locate(self.requests, self.positions), key, value)
        masked_attention(query, key, value, cache, self.requests, self.positions, None, out)


class WeakModel:
    def __init__(self, name: str, module: Any, config: VllmConfig, served: TappedModel) -> None:
        self.module, self.config, like = module, config, served.head.weight
        # By token of the batch. It outlives the graph that fills it.
        self._hidden = like.new_zeros(served.max_tokens, config.model_config.get_hidden_size())
        self.twins = {}
        for layer in attention_layers(module):
            twin = self.twins[layer.layer_name] = copy.copy(layer)  # so, of the same kind
            twin.layer_name = f"{name}.{layer.layer_name}"
            served.config.compilation_config.static_forward_context[twin.layer_name] = twin

    def run(self, caches: Caches, input_ids: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Extend the KV cache by the rows of `table`: tokens, requests and ranks."""
        tokens, requests, ranks = table
        side = WeakPass(caches, self.twins, requests, positions, ranks)
        with uncompiled(side, self.config):
            hidden = forward(self.module, input_ids.index_select(0, tokens), positions)
        self._hidden[tokens] = hidden
        return hidden

    def logits(self, tokens: Tensor) -> Tensor:
        return self.module.compute_logits(self._hidden.index_select(0, tokens))


def weak_model(model: TappedModel, server: ServerOptions, declared: Declaration) -> WeakModel:
    """A smaller model with the same tokenizer, or else the served one, with every layer routed to
    one low-ranked expert."""
    module, config = model.module, model.config
    if key := declared.amateur:
        module, config = load_amateur(config, key, getattr(server.startup, key))
        for layer in attention_layers(module):
            check_attention(layer)
            divert_attention(layer)
    else:
        if not (blocks := [moe for moe in module.modules() if isinstance(moe, MoERunner)]):
            raise UserError(f"{declared.name} finds no experts in this model; leave it out.")
        for moe in blocks:
            check_routable(moe.routed_experts)
            _divert_routing(moe.router)
    return WeakModel(declared.name, module, config, model)


def _divert_routing(router: Any) -> None:
    scale = getattr(router, "routed_scaling_factor", 1)  # 1 where the block applies it instead

    def route_weakly(
        select: Any, hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        weights, ids = select(hidden_states, router_logits, *args, **kwargs)
        if torch.compiler.is_compiling():  # the weak pass runs uncompiled
            return weights, ids
        side = get_forward_context().attn_metadata
        if not isinstance(side, WeakPass):
            return weights, ids
        # Kernels expect k distinct experts, so the following ranks come along at weight 0.
        offsets = torch.arange(ids.shape[1], device=ids.device)
        order = router_logits.argsort(dim=-1, descending=True, stable=True)
        chosen = order.gather(1, (side.ranks[:, None] - 1 + offsets) % order.shape[1])
        weights = (offsets == 0).to(weights.dtype) * scale
        return weights.repeat(len(ids), 1), chosen.to(ids.dtype)

    patch(route_weakly, on=router)
