"""Turns `--decoding` into a worker class, or refuses before any weights load."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from eaacd_vllm.api.requests.admission import Admission
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import with_server_options
from eaacd_vllm.models import setups
from eaacd_vllm.models.amateur import check_amateur
from eaacd_vllm.options import ServerOptions

_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "eaacd_vllm.engine.worker.GpuWorker",
    "vllm.v1.worker.cpu_worker.CPUWorker": "eaacd_vllm.cpu.worker.CpuWorker",
}
_SHARED_WEIGHTS = ("ipc_cache", "model_share")  # load formats
_SHARDED_SAMPLING = "batch-sharded sampling; pass --no-enable-batch-sharded-sampling"


def configure(args: Any, server: ServerOptions, create: Callable[[], VllmConfig]) -> VllmConfig:
    """`create` is vLLM's own `create_engine_config` for these `EngineArgs`."""
    setups.check_arguments(args, server)
    if args.enable_batch_sharded_sampling:
        raise UserError(f"--decoding does not support {_SHARDED_SAMPLING}.")
    if args.worker_cls != "auto":
        raise UserError("--decoding does not support another worker class; remove --worker-cls.")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UserError("--decoding needs the Python front end; unset VLLM_USE_RUST_FRONTEND.")

    args.additional_config = with_server_options(args.additional_config, server)
    config = create()
    setups.check_config(config, server)
    for problem in _problems(config):
        raise UserError(f"--decoding does not support {problem}.")

    _check_shared_weights(config, server)
    admission = Admission(server, config)  # checks the defaults and the fitted files
    _set_memory_aside(config, sum(each.gpu_bytes() for each in admission.observers.values()))
    for key in (method.amateur for method in server.declarations if method.amateur):
        check_amateur(config.model_config, key, getattr(server.startup, key))
    config.parallel_config.worker_cls = _WORKERS[config.parallel_config.worker_cls]
    return config


def _set_memory_aside(config: VllmConfig, size: int) -> None:
    """Each API process takes `size` bytes of the first GPU, which come out of vLLM's share."""
    if size and current_platform.is_cuda():
        size *= config.parallel_config._api_process_count
        left = config.cache_config.resolved_gpu_memory_utilization
        left -= size / current_platform.get_device_total_memory()
        if left <= 0:
            raise UserError(
                f"The API processes need {size / 2**30:.1f} GiB of the GPU, which leaves the model "
                "none; lower --api-server-count, or raise --gpu-memory-utilization."
            )
        config.cache_config.gpu_memory_utilization = left


def _check_shared_weights(config: VllmConfig, server: ServerOptions) -> None:
    """Another process laid such weights out for vLLM's choice of kernel, and ours may differ."""
    steering = [method.name for method in server.declarations if method.experts or method.weak_rank]
    source = config.load_config.load_format
    if steering and source in _SHARED_WEIGHTS and config.kernel_config.moe_backend == "auto":
        raise UserError(
            f"{steering[0]} chooses its own MoE kernel, which weights from {source} may not fit; "
            "pass the same --moe-backend, such as triton, here and to the process that has them."
        )


def _problems(config: VllmConfig) -> Iterator[str]:
    """What only the finished configuration shows."""
    model = config.model_config
    if model.is_deepseek_mla and model.dtype == torch.float16:  # vLLM rescales its residuals
        yield "latent attention in float16; pass --dtype bfloat16"
    if model.is_encoder_decoder:
        yield f"encoder-decoder models; serve {model.model} without --decoding"
    if model.runner_type != "generate":
        yield "pooling; pass --runner generate"
    if model.head_dtype != model.dtype:
        yield "a head_dtype other than the model's; remove it from --hf-overrides"
    if config.parallel_config.enable_batch_sharded_sampling:
        yield _SHARDED_SAMPLING
    ours = type(current_platform).__module__.startswith("eaacd_vllm.")
    if not (current_platform.is_cuda() or ours):
        yield f"vLLM's {current_platform.device_name} build; install its default CUDA wheel"
