"""Step 1 on a loaded model: what it would say had the router sent everything to one expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce

from eaacd_kernels import Readout, Route, expert_states
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Experts
from eaacd_vllm.methods.head import Head
from eaacd_vllm.models.moe_kernels import check_routable, routes_to_one
from eaacd_vllm.models.parts import LORA_ADVICE, Parts, is_adapted, rms_gains

_MOST_STATE_ELEMENTS = 2**27  # rows × experts × hidden size, which a call's memory follows


def lm_head(model: Any, config: Any, needed_by: str | None) -> Head:
    """`needed_by` is a method that needs the head's weights. Without one, any head will do."""
    head: Any = getattr(model, "lm_head", None)
    processor: Any = getattr(model, "logits_processor", None)
    weight: Any = getattr(head, "weight", None)
    plain = weight is not None and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    fault = None
    if is_adapted(processor):
        fault = f"an LM head that no adapter changes; {LORA_ADVICE}"
    elif not plain or processor.soft_cap is not None or getattr(head, "bias", None) is not None:
        fault = (
            "a plain linear LM head, with no quantisation, bias or soft cap; give --decoding only "
            "plain or temper"
        )
    if fault and needed_by:
        raise UserError(f"{needed_by} needs {fault}.")
    if fault:
        device = next(model.parameters()).device
        no_weight = torch.empty(0, config.get_hidden_size(), dtype=config.dtype, device=device)
        return Head(no_weight, vocab=config.get_vocab_size(), linear=model.compute_logits)
    head = head.base_layer if is_adapted(head) else head  # tied to embeddings that have adapters
    return Head(
        weight,
        processor.scale,
        processor.org_vocab_size,
        head.shard_indices.org_vocab_start_index,
        tensor_model_parallel_all_gather,
        lambda x: head.quant_method.apply(head, x),
    )


def _rms_norm(norm: Any) -> tuple[Tensor, float]:
    if (gains := rms_gains(norm)) is None:
        raise UserError(
            "Contrasting experts needs an RMS norm before and after the last MoE block; "
            "offer only methods that need no experts."
        )
    return gains, norm.variance_epsilon


class FinalLayer:
    """Runs the last MoE block through the model's own kernels, whatever their weight layout.

    Call it inside a vLLM forward context. `max_tokens` is the most that those kernels'
    workspace was sized for.
    """

    def __init__(self, parts: Parts, max_tokens: int) -> None:
        family, layer, block = parts.family, parts.last_layer, parts.block
        self.moe, self.gate = block.experts, parts.gate
        check_routable(self.moe.routed_experts)
        self.sigmoid = self.moe.routed_experts.scoring_func == "sigmoid"
        self.block_norm = _rms_norm(parts.block_norm)
        output_scale = getattr(block, family.output_scale) if family.output_scale else 1
        self.readout = Readout(
            self.moe.routed_scaling_factor * output_scale,
            getattr(layer, family.residual_scale) if family.residual_scale else 1,
            *_rms_norm(parts.final_norm),
        )
        self.max_tokens = max_tokens

        config, quant = self.moe.moe_config, self.moe.routed_experts.quant_method
        fitting = _MOST_STATE_ELEMENTS // (config.num_experts * len(self.readout.norm_weight))
        self.max_rows = 1 << max(0, fitting.bit_length() - 1)
        # A kernel that assumes the configured top-k gets routes padded with experts at weight 0.
        self.routes_to_one = routes_to_one(self.moe.routed_experts)
        with self.readout.norm_weight.device:
            offsets = torch.arange(1 if self.routes_to_one else config.experts_per_token)
            ids = torch.arange(max_tokens + config.num_experts)[:, None] + offsets
        self._ids = (ids % config.num_experts).to(quant.topk_indices_dtype or torch.int32)
        self._weights = (offsets == 0).float().repeat(max_tokens, 1)

    def experts(self, residual: Tensor) -> Experts:
        """From the residual stream after attention, [R, D]."""
        outputs, shared, route = self._run(residual)
        return Experts(*expert_states(outputs, shared, residual, route, self.readout))

    def remixed(self, residual: Tensor) -> Tensor:
        """[R, D]: the routed mix of our experts, which should be the model's own final state."""
        outputs, shared, route = self._run(residual)
        shares = route.weights.float() / route.weights.sum(-1, keepdim=True)
        routed = outputs.take_along_dim(route.chosen.long()[..., None], 1)
        outputs[:, 0] = (routed * shares[..., None]).sum(1)
        return expert_states(outputs, shared, residual, route, self.readout)[0][:, 0]

    def _run(self, residual: Tensor) -> tuple[Tensor, Tensor | None, Route]:
        """Each expert's output [R, K, D], the shared expert's [R, D], and the real route."""
        gains, epsilon = self.block_norm
        x = F.rms_norm(residual.to(gains.dtype), gains.shape, gains, epsilon).to(residual.dtype)
        logits = self.gate(x)
        logits = logits[0] if isinstance(logits, tuple) else logits
        weights, chosen = self.moe.router.select_experts(hidden_states=x, router_logits=logits)
        if self.sigmoid:  # whose softmax is then each score over their sum
            logits = F.logsigmoid(logits.float())
        # Three dimensions keep a sum over ranks off the kernels that limit a row's width.
        outputs = tensor_model_parallel_all_reduce(self._every_expert(x))
        if (shared := self.moe.shared_experts) is not None:  # its wrapper is stateful
            shared = tensor_model_parallel_all_reduce(shared._layer(x)[:, None])[:, 0]
        return outputs, shared, Route(logits, weights, chosen)

    def _every_expert(self, x: Tensor) -> Tensor:
        config, size = self.moe.moe_config, x.shape[1]
        experts = config.num_experts
        # Always a copy, which kernels may overwrite.
        inputs = F.pad(x[:, None].expand(-1, experts, -1), (0, config.hidden_dim - size))
        parts = []
        for index, part in enumerate(inputs.flatten(0, 1).split(self.max_tokens)):
            ids = self._ids[index * self.max_tokens % experts :][: len(part)]
            output = self.moe.routed_experts.forward_modular(part, self._weights[: len(part)], ids)
            parts.append(output[:, :size])
        outputs = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        return outputs.unflatten(0, (-1, experts))
