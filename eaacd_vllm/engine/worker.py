"""The worker class that `--decoding` selects, and the calls that the API process makes to it."""

import logging
import shlex
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.worker.gpu_worker import Worker

from eaacd_kernels.backend import INTERPRETED, uses_triton
from eaacd_vllm.declarations import declarations
from eaacd_vllm.engine import stock
from eaacd_vllm.engine.runner import DecodingRunner
from eaacd_vllm.engine.startup import selfcheck, warmup
from eaacd_vllm.upstream.patching import check_role

logger = logging.getLogger(f"vllm.{__name__}")


class DecodingWorker(Worker if TYPE_CHECKING else object):  # type: ignore[misc]
    def init_device(self) -> None:
        super().init_device()
        self._self_check_failed = False
        if not get_pp_group().is_last_rank:  # it has no logits, so it runs as stock vLLM does
            return
        # The CPU worker builds its runner inline, so this is the one way that suits both.
        kind = type(self.model_runner)
        check_role("worker", Worker)
        check_role("runner", kind)
        if self.device.type == "cuda":
            check_role("gpu_runner", kind)
        stock.vet_messages()
        self.model_runner.__class__ = type(f"Decoding{kind.__name__}", (DecodingRunner, kind), {})

    def compile_or_warm_up_model(self) -> Any:
        if not isinstance(runner := self.model_runner, DecodingRunner):
            return super().compile_or_warm_up_model()
        stock.vet(runner, stock.Runner, "runner")
        if self.device.type == "cuda":
            stock.vet(runner, stock.GpuRunner, "runner")
        if (kv_cache := getattr(runner, "extensible_kv_cache", None)) is not None:
            # This cache is sized from warm-up's peaks, not from the earlier profile.
            torch.accelerator.reset_peak_memory_stats(self.device)
            warmup.rehearse(runner, runner.decoder)
            kv_cache.record_transient_peak()
            torch.accelerator.empty_cache()
        with warmup.wider_logits(runner, runner.decoder):
            times = super().compile_or_warm_up_model()
        if kv_cache is None:
            self._get_ready()
        return times

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        if isinstance(self.model_runner, DecodingRunner):
            self._get_ready()

    def self_check_failed(self) -> bool:
        return self._self_check_failed

    def _get_ready(self) -> None:
        self._self_check_failed = not selfcheck.run(self)
        if get_tensor_model_parallel_rank() == 0:
            self._announce()

    def _announce(self) -> None:
        decoder = self.model_runner.decoder
        server = decoder.server
        options = server.defaults.model_dump(exclude={"decoding"}) | server.startup.model_dump()
        unused = tuple(f"{name}_" for name in declarations() if name not in server.methods)
        backend = "PyTorch"
        if uses_triton(self.device):
            backend = "Triton's interpreter" if INTERPRETED else "Triton"
            backend += f", {len(decoder.graphs)} CUDA graphs"
        logger.info(
            "Decoding: methods %s (default %s); options %s; kernels %s; extra memory %.0f MiB%s",
            ", ".join(server.methods),
            server.defaults.decoding,
            " ".join(
                f"{k}={shlex.quote(str(v))}"
                for k, v in options.items()
                if v not in (None, []) and not k.startswith(unused)
            ),
            backend,
            self.model_runner.decoding_memory.held / 2**20,
            "".join(f" and a second KV cache for {name}" for name in decoder.jobs.weak),
        )


class GpuWorker(DecodingWorker, Worker):
    pass
