"""Compiled kernels that PyTorch cannot run on fake tensors. Only their results' shapes are kept."""

import contextlib
import pkgutil
from types import SimpleNamespace

import torch


def _like_hidden_states(hidden_states, **_):
    return torch.empty_like(hidden_states, dtype=torch.bfloat16)


def _product(a, b, *_, out=None, out_dtype=torch.bfloat16, **__):
    return a.new_empty(len(a), len(b), dtype=out_dtype) if out is None else out


def _flash_attention_3(query, key, value, new_key, new_value, query_for_values, out, *_):
    if out is None:  # as latent attention calls it
        out = query.new_empty(*query.shape[:-1], value.shape[-1])
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    return out, log_sums, out, log_sums


_OPS = {
    "_C::weak_ref_tensor": lambda x: x.new_empty_strided(x.shape, x.stride()),
    "_vllm_fa2_C::varlen_fwd": lambda query, key, value, out, *_: [out, out],
    "_vllm_fa3_C::fwd": _flash_attention_3,
    "_vllm_fa3_C::get_scheduler_metadata": lambda *_: torch.empty(1, device="cuda").int(),
    "_C::gptq_marlin_repack": lambda w, k, n, bits, *_: w.new_empty(k // 16, n * bits // 2),
    "symm_mem::two_shot_all_reduce_": lambda x, *_: x,
    "symm_mem::multimem_all_reduce_": lambda x, *_: x,
    "_moe_C::moe_wna16_marlin_gemm": lambda x, out, *_: out,
}
_FUNCTIONS = {
    "vllm.utils.flashinfer:flashinfer_cute_dsl_fused_moe_bf16": lambda moe_output, **_: moe_output,
    "flashinfer.fused_moe:cutlass_fused_moe": lambda output, **_: output,
    "flashinfer.fused_moe:trtllm_bf16_moe": _like_hidden_states,
    "flashinfer.fused_moe:trtllm_bf16_routed_moe": _like_hidden_states,
    "flashinfer.fused_moe:trtllm_fp8_block_scale_moe": _like_hidden_states,
    "flashinfer.fused_moe:trtllm_fp8_block_scale_routed_moe": _like_hidden_states,
    "flashinfer.gemm:gemm_fp8_nt_groupwise": _product,
    "flashinfer.decode:trtllm_batch_decode_with_kv_cache": lambda out, **_: out,
    "flashinfer.prefill:trtllm_batch_context_with_kv_cache": lambda out, **_: out,
}


def _kernel(device, name, result):
    def run(*args, **kwargs):
        device.launch(name)
        return result(*args, **kwargs)

    return run


class _Binary:
    """A library whose functions are kernels that write into their arguments."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, function):
        return _kernel(self._device, f"flashinfer::{function}", lambda *_, **__: None)


def install(device, mode):
    torch._C._cuda_getCurrentRawStream = lambda _: device.stream.cuda_stream
    torch.cuda.MemPool = object
    torch.cuda.use_mem_pool = lambda *_, **__: contextlib.nullcontext()
    seed_and_offset = torch.zeros(16, dtype=torch.uint8)
    torch.cuda.default_generators = [
        SimpleNamespace(get_state=lambda: seed_and_offset, set_state=lambda _: None)
    ]
    mode.bodies.update(_OPS)
    for path, result in _FUNCTIONS.items():
        module, name = path.split(":")
        setattr(pkgutil.resolve_name(module), name, _kernel(device, name, result))

    from cutlass import cute
    from flashinfer.jit.core import JitSpec
    from vllm.model_executor.models import registry
    from vllm.v1.sample.ops import topk_topp_triton

    cute.compile = lambda *_, **__: _kernel(device, "cute", lambda *_, **__: None)
    JitSpec.build_and_load = lambda _: _Binary(device)
    topk_topp_triton.programs_per_sm_cuda = lambda *_: 1  # vLLM asks the compiled kernel
    registry._run_in_subprocess = lambda job: job()  # a new process would find no GPU
