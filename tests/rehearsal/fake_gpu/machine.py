"""Importing this makes the process a GPU machine, whose card `insert` then chooses.

The slow imports that no card affects happen here, so that forks of this process share them.
"""

import importlib
import os
import sys

from tests.rehearsal.fake_gpu import driver, runtime
from tests.rehearsal.fake_gpu.device import Device
from tests.support import garbage

os.environ.pop("TRITON_INTERPRET", None)
os.environ.update(
    CUDA_VISIBLE_DEVICES="0,1",
    FLASHINFER_NO_DOWNLOAD="1",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",  # Inductor needs a real device
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HAS_FLASHINFER_CUBIN="1",  # as in vLLM's image; else it looks for them online
    VLLM_USE_DEEP_GEMM="0",  # it needs a real device, and is chosen only where nvcc is
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
device = Device()
driver.load_libcuda()
sys.modules["vllm.cumem_allocator"] = None  # it needs a real driver; see `install_sleep`
for _name in ("_dynamo", "_inductor.compile_fx", "distributed.fsdp"):  # these subclass streams
    importlib.import_module(f"torch.{_name}")
runtime.install(device)
driver.install_nvml(device)
driver.install_memory(device)
driver.install_sleep()
for _name in (
    "cutlass",
    "transformers.modeling_utils",
    "vllm.engine.arg_utils",
    "vllm.entrypoints.anthropic.protocol",
    "vllm.multimodal",
    "vllm.renderers",
    "vllm.v1.engine",
):
    importlib.import_module(_name)
garbage.take_over_freezing()
garbage.freeze_survivors()


def insert(card, caches):
    os.environ.update(VLLM_CACHE_ROOT=str(caches), FLASHINFER_WORKSPACE_BASE=str(caches))
    from tests.rehearsal.fake_gpu import collectives, libraries, tensors, triton_kernels

    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*divmod(card.sm, 10))
    device.card = card
    triton_kernels.install(device)
    mode = tensors.install(device)
    collectives.install(device, mode)
    libraries.install(device, mode)
    mode.__enter__()
    return device
