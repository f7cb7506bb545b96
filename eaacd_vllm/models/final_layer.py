"""Step 1 on a loaded model: what it would say had the router sent everything to one expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.platforms import current_platform

from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.head import Head
from eaacd_vllm.models import Family


def lm_head(model: Any) -> Head:
    head, processor = model.lm_head, model.logits_processor
    weight: Any = getattr(head, "weight", None)
    plain = weight is not None and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    if not plain or processor.soft_cap is not None or getattr(head, "bias", None) is not None:
        raise UserError("--decoding needs a plain linear LM head; use an unquantised one.")
    first_token = head.shard_indices.org_vocab_start_index
    vocab = processor.org_vocab_size
    return Head(weight, processor.scale, vocab, first_token, tensor_model_parallel_all_gather)


class FinalLayer:
    """Runs the last MoE block through the model's own kernels, whatever their weight layout.

    Call it inside a vLLM forward context. `max_tokens` is the most that those kernels'
    workspace was sized for.
    """

    def __init__(self, model: Any, family: Family, max_tokens: int) -> None:
        layer = model.model.layers[-1]
        self.block = getattr(layer, family.block)
        self.moe: Any = getattr(self.block, "experts", None)
        if self.moe is None:
            raise UserError("--decoding needs a model whose last layer is a mixture of experts.")
        self.gate = self.block.gate if self.moe.gate is None else self.moe.gate
        self.block_norm, self.final_norm = layer.post_attention_layernorm, model.model.norm
        self.residual_scale = getattr(layer, family.residual_scale) if family.residual_scale else 1
        self.output_scale = self.moe.routed_scaling_factor * (
            getattr(self.block, family.output_scale) if family.output_scale else 1
        )
        self.max_tokens = max_tokens

        routed = self.moe.routed_experts
        if routed.quant_method.is_monolithic:
            raise UserError("This MoE kernel hides its routing; pass --moe-backend triton.")
        kernel = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
        # Other kernels assume the configured top-k, whatever they are passed.
        self.routes_to_one = current_platform.is_cpu() or type(kernel).__name__ == "TritonExperts"

    def experts(self, residual: Tensor) -> Experts:
        """From the residual stream after attention, [R, D]."""
        x = self.block_norm.forward(residual)  # `forward` skips the tap on this module
        gates, weights, chosen = self._route(x)
        outputs = self._block_outputs(x, weights.sum(-1))
        hidden = torch.add(residual[:, None], outputs, alpha=self.residual_scale)
        # Compared rather than scattered: NaN router logits can yield an id out of range.
        routed = (chosen[..., None].long() == torch.arange(gates.shape[1], device=x.device)).any(1)
        return Experts(self._normed(hidden), gates, routed)

    def check(self, model: Any, head: Head) -> None:
        """Refuse to serve unless our pieces reproduce the model's own, on random rows."""
        weight = self.final_norm.weight
        noise = torch.Generator("cpu").manual_seed(0)  # the same on every rank
        x = torch.randn(min(8, self.max_tokens), len(weight), generator=noise).to(weight)

        batched = type(self.block).__module__.startswith("transformers.")  # it takes [1, T, D]
        expected = self.block(x[None].clone() if batched else x.clone()).view_as(x)
        _, weights, chosen = self._route(x)
        outputs = self._block_outputs(x, weights.sum(-1)).take_along_dim(
            chosen.long()[..., None], 1
        )
        mixed = (outputs * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(1)
        _require_close(
            mixed,
            expected,
            "The routed mix of the per-expert outputs does not reproduce the MoE block's own",
            "try --moe-backend triton, or unquantised weights",
        )
        _require_close(
            head.project(self._normed(x.float())),
            model.compute_logits(self.final_norm.forward(x.clone())),
            "An RMS norm and a linear head do not reproduce this model's logits",
            "serve it without --decoding",
        )

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All gates [R, K], then the weights and ids [R, k] that the block really uses."""
        logits, _ = self.gate(x)
        weights, chosen = self.moe.router.select_experts(hidden_states=x, router_logits=logits)
        return logits.float().softmax(-1), weights.float(), chosen

    def _block_outputs(self, x: Tensor, weight: Tensor) -> Tensor:
        """w·E_e(x) + S(x) for every expert e: [R, K, D], float32."""
        experts = self.moe.moe_config.num_experts
        inputs = x[:, None].expand(-1, experts, -1).reshape(-1, x.shape[1])
        ids = torch.arange(len(inputs), device=x.device) % experts
        outputs = torch.empty_like(inputs, dtype=torch.float32)
        for start in range(0, len(inputs), self.max_tokens):
            part = slice(start, start + self.max_tokens)
            outputs[part] = self._run_routed(inputs[part], ids[part])
        outputs = outputs.unflatten(0, (-1, experts))
        outputs *= (weight * self.output_scale)[:, None, None]
        if self.moe.shared_experts is not None:
            outputs += self.moe.shared_experts._layer(x)[:, None]  # its wrapper is stateful
        return tensor_model_parallel_all_reduce(outputs)

    def _run_routed(self, x: Tensor, expert: Tensor) -> Tensor:
        """Send each token to one expert, padding its route with others at weight 0 if need be."""
        config, routed = self.moe.moe_config, self.moe.routed_experts
        offsets = torch.arange(
            1 if self.routes_to_one else config.experts_per_token, device=x.device
        )
        ids = (expert[:, None] + offsets) % config.num_experts
        weights = (offsets == 0).float().repeat(len(x), 1)
        ids = ids.to(routed.quant_method.topk_indices_dtype or torch.int32)
        # Always a copy, which kernels may overwrite.
        padded = F.pad(x, (0, config.hidden_dim - x.shape[1]))
        return routed.forward_modular(padded, weights, ids)[:, : x.shape[1]]

    def _normed(self, hidden: Tensor) -> Tensor:
        """In float32, so that the small differences between experts survive."""
        norm = self.final_norm
        return F.rms_norm(hidden, hidden.shape[-1:], norm.weight.float(), norm.variance_epsilon)


def _require_close(ours: Tensor, theirs: Tensor, problem: str, remedy: str) -> None:
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 5e-2
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-20)
    if not error <= tolerance:  # also when NaN
        raise UserError(f"{problem} (relative error {error:.2g}); {remedy}.")
