"""vLLM's CPU platform, steered away from every compiled kernel that the CUDA wheel lacks."""

import ctypes
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from eaacd_vllm.upstream import releases
from eaacd_vllm.upstream.patching import patch

if TYPE_CHECKING:  # vllm.config imports this module
    from vllm.config import VllmConfig

DEFAULT_KV_CACHE_BYTES = 1 << 30
DEFAULT_BLOCK_SIZE = 16
_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # pinned threads crawl on a busy host
    # Waking a thread for each product is slow, so it spins for a while first. Spinning for longer
    # gains little, and on a busy host it keeps the other threads from their core.
    "GOMP_SPINCOUNT": "4000",
    "THP_MEM_ALLOC_ENABLE": "1",  # PyTorch then asks for huge pages
}


class TorchCpuPlatform(CpuPlatform):
    """Still reports `is_cpu()`, which selects vLLM's CPU worker, router and linear layers."""

    simple_compile_backend = "eager"  # vLLM compiles a few helpers, which would need a C++ compiler

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # X86 would demand the triton-cpu package

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]  # steers `--dtype auto`: most CPUs only emulate bfloat16

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        patch(allow_any_block_size, allow_every_cache_dtype, need_no_instruction_set)
        return super().get_attn_backend_cls(*args, **kwargs)

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """An op takes longer to call. A compiler needs one, and so does a latent side pass."""
        from vllm.config import get_current_vllm_config

        config = get_current_vllm_config()
        return bool(config.compilation_config.mode or config.model_config.use_mla)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "eaacd_vllm.cpu.communicator.TorchCpuCommunicator"

    @classmethod
    def import_kernels(cls) -> None:
        from eaacd_vllm.cpu import (  # noqa: F401
            attention_ops,
            conv_ops,
            layer_ops,
            moe_ops,
            runner_ops,
            sampler_ops,
        )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        if releases.is_unset(compilation.mode):  # compiling needs a C++ toolchain and takes minutes
            compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["none"]  # every CustomOp takes its PyTorch path
        vllm_config.kernel_config.enable_jit_warmup = False

        cache, model = vllm_config.cache_config, vllm_config.model_config
        if cache.kv_cache_memory_bytes is None:  # else it takes most of the host's memory
            cache.kv_cache_memory_bytes = DEFAULT_KV_CACHE_BYTES
        if not cache.user_specified_block_size:
            # vLLM's 128 suits its own kernels; the prefix cache only hits whole blocks.
            cache.block_size, cache.user_specified_block_size = DEFAULT_BLOCK_SIZE, True
        if model is not None and model.original_max_model_len is None:
            model.original_max_model_len = -1  # shrink the context to fit the KV cache

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.utils.torch_utils import startup_omp_num_threads

        for name, value in _ENVIRONMENT.items():  # which the engine's process inherits
            os.environ.setdefault(name, value)
        parallel = vllm_config.parallel_config
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        executor, caching = parallel.distributed_executor_backend, cache.enable_prefix_caching
        chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # vLLM adds a process just to pin it
        if (model := vllm_config.model_config) is not None and model.use_mla:
            # vLLM turns these off, though its latent attention has the PyTorch code for both.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
            cache.enable_prefix_caching = caching
        # PyTorch's own count ignores a container's CPU quota, which spinning would use up.
        threads = min(torch.get_num_threads(), startup_omp_num_threads(parallel.world_size))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Each worker calls this before it loads the model."""
        import numba
        from vllm.triton_utils import HAS_TRITON

        from eaacd_vllm.cpu import layer_ops, moe_ops, weights

        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        # Numba has turned nesting on, with which PyTorch's attention starts threads for each tile.
        ctypes.CDLL(torch._C.__file__).omp_set_max_active_levels(1)
        patch(weights.load_as_stored, weights.multiply_as_stored)
        patch(moe_ops.run_experts, moe_ops.honour_expert_map)
        patch(layer_ops.normalise_at_once, layer_ops.rotate_at_once)
        if HAS_TRITON and releases.needs(truncate_in_pytorch.__name__):
            patch(truncate_in_pytorch)


# Blocks of 32, and AVX-512 for FP8, are the needs of vLLM's compiled attention and not of ours.
def allow_any_block_size(_stock: Any, *_args: Any, **_kwargs: Any) -> list[Any]:
    from vllm.v1.attention.backend import MultipleOf

    return [MultipleOf(1)]


def allow_every_cache_dtype(stock: Any, kv_cache_dtype: str | None) -> bool:
    return kv_cache_dtype in (
        None,
        "bfloat16",
        "float16",
        *stock.__self__.supported_kv_cache_dtypes,
    )


def need_no_instruction_set(_stock: Any, *_args: Any, **_kwargs: Any) -> str:
    return "vec"


def truncate_in_pytorch(_stock: Any, logits: Tensor, k: Any, p: Any, **_hints: Any) -> Tensor:
    """Top-k and top-p are the one vLLM kernel that Triton's interpreter cannot run."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)
