"""Apart from the GPU's worker, because importing vLLM's CPU worker disables CUDA streams."""

from vllm.v1.worker.cpu_worker import CPUWorker

from eaacd_vllm.engine.worker import DecodingWorker


class CpuWorker(DecodingWorker, CPUWorker):
    pass
