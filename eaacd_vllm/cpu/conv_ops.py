"""The short convolution of a hybrid such as LFM2. vLLM has its prefill in PyTorch already."""

from torch import Tensor

from eaacd_vllm.cpu.registry import op


@op
def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_start_loc: Tensor | None,
    padding_slot: int,
) -> Tensor:
    """One token [R, D] of each request."""
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    own = states[slots]
    out = causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
    states[slots] = own
    return out[..., 0]
