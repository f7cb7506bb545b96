"""Steers vLLM's choice of MoE kernel, in the layers where a method chooses the experts.

vLLM's first choice may route for itself (a B200's), or insist on the configured top-k (an H100's),
which makes running every expert cost k times as much. Every other layer keeps vLLM's choice.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from eaacd_vllm.declarations import Declaration
from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream.patching import patched

# These take k from the routes that they are passed. Any other is assumed not to.
_ANY_TOP_K = ("TritonExperts", "MarlinExperts", "OAITritonExperts", "TrtLlmFp8ExpertsModular")


@contextmanager
def usable_moe_kernels(config: VllmConfig, methods: Iterable[Declaration]) -> Iterator[None]:
    """Load the served model inside this. A back end that the user named is kept."""
    methods = list(methods)
    reroutes = any(method.weak_rank for method in methods)
    runs_all_experts = any(method.experts for method in methods)
    last = config.model_config.get_total_num_hidden_layers() - 1

    def steer_moe_kernel(choose: Any, self: Any, prefix: str, quantisation: Any, moe: Any) -> Any:
        all_experts = runs_all_experts and extract_layer_index(prefix) == last
        moe.require_decomposed_backend |= reroutes or all_experts
        if all_experts and quantisation is None and moe.moe_backend == "auto":
            moe.moe_backend = "triton"
        return choose(self, prefix, quantisation, moe)

    with patched(steer_moe_kernel) if current_platform.is_cuda() else nullcontext():
        yield


def check_routable(routed: RoutedExperts) -> None:
    if routed.quant_method.is_monolithic:
        raise UserError("This MoE kernel hides its routing; pass --moe-backend triton.")
    if routed.custom_routing_function or routed.scoring_func not in ("softmax", "sigmoid"):
        raise UserError(
            "This model's router is neither a softmax nor a sigmoid that vLLM computes; "
            "offer only methods that need no experts."
        )


def routes_to_one(routed: RoutedExperts) -> bool:
    """Whether this layer's kernel can send a token to a single expert."""
    kernel = getattr(getattr(routed.quant_method, "moe_kernel", None), "fused_experts", None)
    return current_platform.is_cpu() or type(kernel).__name__ in _ANY_TOP_K
