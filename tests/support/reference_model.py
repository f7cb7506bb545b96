"""Runs a checkpoint through transformers, with any attention mask, and shows its insides."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedConfig

SIGMOID_ROUTERS = ("deepseek_v3", "glm4_moe", "lfm2_moe", "minimax_m2")


class HandwrittenBlock(torch.nn.Module):
    """LLaMA-MoE's and DeepSeek-MoE's blocks, from their papers, in transformers' interface."""

    def __init__(self, config, layer, weights):
        super().__init__()
        self.config, self.weights = config, weights
        self.is_llama = config["model_type"] == "llama_moe"
        self.scale = config["score_scale_factor"][layer] if self.is_llama else 1

    def gate(self, x):
        if self.is_llama:
            hidden = (x @ self.weights["gate.gate_network.0.weight"].T).tanh()
            logits = hidden @ self.weights["gate.gate_network.2.weight"].T
            top, ids = logits.topk(self.config["num_selects"])
            return logits, top.softmax(-1), ids
        logits = x @ self.weights["gate.weight"].T
        return logits, *logits.softmax(-1).topk(self.config["num_experts_per_tok"])

    def swiglu(self, x, pattern):
        gate, up, down = (self.weights[pattern.format(part)] for part in ("gate", "up", "down"))
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def experts(self, x, ids, weights):
        out = torch.zeros_like(x)
        for e in ids.unique().tolist():
            llama, deepseek = f"calculator.experts.weight_{{}}.{e}", f"experts.{e}.{{}}_proj.weight"
            share = (weights * (ids == e)).sum(-1, keepdim=True)
            out += share * self.swiglu(x, llama if self.is_llama else deepseek)
        return out * self.scale

    def shared(self, x):
        return 0 if self.is_llama else self.swiglu(x, "shared_experts.{}_proj.weight")

    def forward(self, x):
        _, weights, ids = self.gate(x[0])
        return (self.experts(x[0], ids, weights) + self.shared(x[0]))[None]


def _load(path):
    config, _ = PreTrainedConfig.get_config_dict(path)
    if config["model_type"] not in ("llama_moe", "deepseek"):
        return AutoModelForCausalLM.from_pretrained(
            path,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="batched_mm" if "num_experts_per_tok" in config else None,
        )
    if config["model_type"] == "deepseek":
        tensors = load_file(Path(path) / "model.safetensors")
    else:
        tensors = torch.load(Path(path) / "pytorch_model.bin")
    tensors = {name: weight.float() for name, weight in tensors.items()}
    llama = {key: value for key, value in config.items() if key not in ("model_type", "auto_map")}
    model = LlamaForCausalLM(LlamaConfig(**llama, attn_implementation="eager"))
    model.load_state_dict(tensors, strict=False)
    for index in range(config.get("first_k_dense_replace", 0), config["num_hidden_layers"]):
        prefix = f"model.layers.{index}.mlp."
        block = {name.removeprefix(prefix): w for name, w in tensors.items() if prefix in name}
        model.model.layers[index].mlp = HandwrittenBlock(config, index, block)
    return model.eval()


@dataclass
class Run:
    logits: torch.Tensor  # [T, V]
    streams: list  # [T, D] after 0, 1, ... decoder layers
    residual: torch.Tensor  # [T, D] after the last layer's attention
    attention: torch.Tensor  # [T, keys] in the last layer, averaged over heads


def _part(owner, *names):
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


def block_of(layer):
    return _part(layer, "block_sparse_moe", "feed_forward", "mlp")


def _block_norm(layer):
    return _part(layer, "ffn_norm", "post_attention_layernorm")


def route(block, x):
    """Router logits, then the weights and ids of the chosen experts."""
    return _part(block, "router", "gate")(x, *block.buffers(recurse=False))  # a selection bias


def shared_output(block, x):
    if hasattr(block, "shared_expert"):
        return block.shared_expert_gate(x).sigmoid() * block.shared_expert(x)
    if hasattr(block, "shared_experts"):
        return block.shared_experts(x)
    return block.shared(x) if isinstance(block, HandwrittenBlock) else 0


class ReferenceModel:
    def __init__(self, model):
        """`model` is a checkpoint's folder, or a transformers model with eager attention."""
        self.model = model if isinstance(model, torch.nn.Module) else _load(model)
        self.model.requires_grad_(False)
        self.config, self.layers = self.model.config, self.model.model.layers
        kinds = getattr(self.config, "layer_types", None) or [None] * len(self.layers)
        self.windows = [
            self.config.sliding_window if k == "sliding_attention" else 10**9 for k in kinds
        ]

    def head(self, hidden):
        return self.model.lm_head(hidden) / getattr(self.config, "logits_scaling", 1)

    def run(self, tokens, positions=None, visible=None, rank=None, cache=None):
        """`visible` [T, keys] narrows causal attention; `rank` routes to that expert alone.

        With a transformers `cache`, the keys are its positions from 0 and then these tokens'.
        """
        device = self.model.device
        positions = torch.arange(len(tokens)) if positions is None else torch.tensor(positions)
        past = torch.arange(0 if cache is None else cache.get_seq_length())
        distance = positions[:, None] - torch.cat([past, positions])
        causal = distance >= 0 if visible is None else (distance >= 0) & visible
        streams, seen, hooks = [], {}, []

        def masker(window):
            mask = torch.where(causal & (distance < window), 0, -torch.inf).to(
                self.model.lm_head.weight
            )
            return lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask[None, None]})

        def weak(block, args, stock):
            x = args[0][0]
            ids = route(block, x)[0].argsort(-1, descending=True)[:, rank - 1 : rank]
            weights = torch.full((len(x), 1), getattr(self.config, "routed_scaling_factor", 1.0))
            output = (block.experts(x, ids, weights) + shared_output(block, x))[None]
            return (output, *stock[1:]) if isinstance(stock, tuple) else output

        for layer, window in zip(self.layers, self.windows, strict=True):
            norm = _part(layer, "input_layernorm", "operator_norm")
            hooks.append(norm.register_forward_pre_hook(lambda _, a: streams.append(a[0][0])))
            if attention := getattr(layer, "self_attn", None):
                hooks.append(attention.register_forward_pre_hook(masker(window), with_kwargs=True))
            if rank and hasattr(block_of(layer), "experts"):
                hooks.append(block_of(layer).register_forward_hook(weak))
        hooks += [
            layer.self_attn.register_forward_hook(lambda _, a, out: seen.update(attention=out[1])),
            _block_norm(layer).register_forward_pre_hook(
                lambda _, args: seen.update(residual=args[0][0])
            ),
        ]
        try:
            logits = self.model(
                torch.tensor([tokens], device=device),
                position_ids=positions[None].to(device),
                attention_mask=torch.ones((1, distance.shape[1]), device=device),
                cache=cache,
                use_cache=cache is not None,
            ).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        return Run(logits, streams, seen["residual"], seen["attention"][0].float().mean(0))

    def experts(self, residual):
        """For one position: every expert's logits [K, V], the gates [K] and the routed ids."""
        layer = self.layers[-1]
        block, x = block_of(layer), _block_norm(layer)(residual[None])
        router_logits, weights, routed = route(block, x)
        count = router_logits.shape[-1]
        ids = torch.arange(count, device=x.device)[:, None]
        outputs = block.experts(x.expand(count, -1), ids, weights.sum().expand(count, 1))
        outputs = (outputs + shared_output(block, x)) * getattr(
            self.config, "residual_multiplier", 1
        )
        logits = self.head(_part(self.model.model, "norm", "embedding_norm")(residual + outputs))
        sigmoid = self.config.model_type in SIGMOID_ROUTERS
        scores = router_logits[0].float()
        scores = scores.sigmoid() if sigmoid else scores.softmax(-1)
        return logits, scores / scores.sum(), sorted(routed[0].tolist())
