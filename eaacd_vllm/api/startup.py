"""Turns `--decoding` into a worker class, or refuses before any weights load."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from eaacd_vllm.api.frontend import new_admission
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import with_server_options
from eaacd_vllm.models.amateur import check_amateur
from eaacd_vllm.options import ServerOptions

_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "eaacd_vllm.engine.worker.GpuWorker",
    "vllm.v1.worker.cpu_worker.CPUWorker": "eaacd_vllm.cpu.worker.CpuWorker",
}
# An engine argument, the test for a value that we cannot serve, and why.
_UNSUPPORTED_ARGUMENTS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "speculative_config": (bool, "speculative decoding"),
    "enable_lora": (bool, "LoRA"),
    "pipeline_parallel_size": (lambda size: size > 1, "pipeline parallelism"),
    "data_parallel_size": (lambda size: size > 1, "data parallelism (run replicas instead)"),
    "decode_context_parallel_size": (lambda size: size > 1, "context parallelism"),
    "prefill_context_parallel_size": (lambda size: size > 1, "context parallelism"),
    "enable_eplb": (bool, "expert load balancing"),
    "enable_dbo": (bool, "dual-batch overlap"),
    "enable_batch_sharded_sampling": (bool, "batch-sharded sampling"),
    "kv_transfer_config": (bool, "KV connectors"),
    "kv_offloading_size": (bool, "KV offloading"),
    "cpu_offload_gb": (bool, "weight offloading"),
    "offload_group_size": (bool, "weight offloading"),
    "enable_sleep_mode": (bool, "sleep mode"),
    "weight_transfer_config": (bool, "live weight updates"),
    "enable_prompt_embeds": (bool, "prompt embeddings"),
    "enable_return_routed_experts": (bool, "returning routed experts"),
    "worker_cls": (lambda name: name != "auto", "another worker class"),
}


def configure(args: Any, server: ServerOptions, create: Callable[[], VllmConfig]) -> VllmConfig:
    """`create` is vLLM's own `create_engine_config` for these `EngineArgs`."""
    for name, (unsupported, feature) in _UNSUPPORTED_ARGUMENTS.items():
        if unsupported(getattr(args, name)):
            flag = "--" + name.replace("_", "-")
            raise UserError(f"--decoding does not support {feature}; remove {flag}.")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise UserError("--decoding needs the Python front end; unset VLLM_USE_RUST_FRONTEND.")

    args.additional_config = with_server_options(args.additional_config, server)
    config = create()
    for problem in _problems(config):
        raise UserError(f"--decoding does not support {problem}.")

    new_admission(config)  # checks the defaults and the risk model
    for key in (method.amateur for method in server.declarations if method.amateur):
        check_amateur(config.model_config, key, getattr(server.startup, key))
    config.parallel_config.worker_cls = _WORKERS[config.parallel_config.worker_cls]
    return config


def _problems(config: VllmConfig) -> Iterator[str]:
    """What only the finished configuration shows."""
    model = config.model_config
    if model.is_deepseek_mla and model.dtype == torch.float16:  # vLLM rescales its residuals
        yield "latent attention in float16; pass --dtype bfloat16"
    if model.is_encoder_decoder:
        yield f"encoder-decoder models; serve {model.model} without --decoding"
    if model.is_multimodal_model and not model.multimodal_config.language_model_only:
        yield "images, audio or video; pass --language-model-only"
    if model.runner_type != "generate":
        yield "pooling; pass --runner generate"
    if model.head_dtype != model.dtype:
        yield "a head_dtype other than the model's; remove it from --hf-overrides"
    if config.speculative_config is not None:
        yield "speculative decoding; serve the target model itself"
    if config.parallel_config.enable_batch_sharded_sampling:
        yield "batch-sharded sampling; pass --no-enable-batch-sharded-sampling"
    ours = type(current_platform).__module__.startswith("eaacd_vllm.")
    if not (current_platform.is_cuda() or ours):
        yield f"vLLM's {current_platform.device_name} build; install its default CUDA wheel"
