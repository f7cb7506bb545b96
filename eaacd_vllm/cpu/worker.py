"""Apart from the GPU's worker, because importing vLLM's CPU worker disables CUDA streams."""

from vllm.v1.worker.cpu_worker import CPUWorker

from eaacd_kernels import uses_triton
from eaacd_vllm.cpu.decode_attention import shadow_attention
from eaacd_vllm.cpu.sampler_ops import gumbel_noise
from eaacd_vllm.engine.kernels import KERNELS
from eaacd_vllm.engine.worker import DecodingWorker


class CpuWorker(DecodingWorker, CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        if not uses_triton(self.device):  # else Triton's interpreter runs the GPU's kernels
            KERNELS.shadow_attention, KERNELS.gumbel_noise = shadow_attention, gumbel_noise
