"""Apart from the GPU's worker, because importing vLLM's CPU worker disables CUDA streams."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.cpu_worker import CPUWorker

from eaacd_kernels import PagedKV, masked_attention, uses_triton
from eaacd_vllm.cpu.in_place import is_read_in_place
from eaacd_vllm.cpu.sampler_ops import gumbel_noise
from eaacd_vllm.engine.kernels import KERNELS
from eaacd_vllm.engine.worker import DecodingWorker


class CpuWorker(DecodingWorker, CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        if not uses_triton(self.device):  # else Triton's interpreter runs the GPU's kernels
            KERNELS.shadow_attention, KERNELS.gumbel_noise = _shadow_attention, gumbel_noise


def _shadow_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: PagedKV, *more: Any
) -> None:
    attend = masked_attention
    if cache.keys.shape == cache.values.shape and is_read_in_place(cache.keys):
        from eaacd_vllm.cpu.decode_attention import shadow_attention as attend  # slow to import
    attend(query, key, value, cache, *more)
