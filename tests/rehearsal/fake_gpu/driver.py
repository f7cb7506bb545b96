"""NVIDIA's driver, as vLLM reaches it past PyTorch: libcuda, NVML and virtual memory."""

import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

# What vLLM's extensions link against. They must load, because they declare the custom ops.
_SYMBOLS = ("cuInit", "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
_NO_DEVICE = 100


def load_libcuda():
    source = "".join(f"int {name}() {{ return {_NO_DEVICE}; }}\n" for name in _SYMBOLS)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        flags = ("-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-")
        subprocess.run(["cc", *flags, "-o", library], input=source, text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def install_nvml(device):
    """With this, vLLM detects its CUDA platform by itself."""
    from vllm.third_party import pynvml

    memory = device.memory
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda: None,
        "DeviceGetName": lambda: device.card.name,
        "DeviceGetCudaComputeCapability": lambda: divmod(device.card.sm, 10),
        "DeviceGetP2PStatus": lambda: int(not device.card.nvlink),
        "DeviceGetMemoryInfo": lambda: SimpleNamespace(total=memory.total, free=memory.free()),
        "SystemGetConfComputeState": lambda: SimpleNamespace(ccFeature=0),
    }
    for name, answer in answers.items():
        setattr(pynvml, f"nvml{name}", lambda *_, answer=answer, **__: answer())


class _VirtualMemory:
    """A handle is the size of its allocation."""

    def __init__(self, memory):
        self.memory = memory

    def granularity(self, *_):
        return 2 << 20

    def reserve(self, size):
        return 1 << 40

    def create(self, size, *_):
        if size > self.memory.free():
            raise RuntimeError("The fake GPU has no memory left for the KV cache.")
        self.memory.mapped += size
        return size

    def release(self, handle):
        self.memory.mapped -= handle

    def _nothing(self, *_):
        return None

    ensure_context = unusable_runtime_reason = set_access = map = unmap = free_reserved = _nothing


def install_memory(device):
    """Memory that is not the allocator's: the extensible KV cache's, and mapped host buffers."""
    from vllm.utils import extensible_tensor, vmm_driver

    def view(shape, dtype):
        device.untracked = True
        tensor = torch.empty(shape, dtype=dtype, device="cuda")
        device.untracked = False
        return tensor

    vmm_driver.CudaVmmDriver = lambda: _VirtualMemory(device.memory)
    extensible_tensor.uint8_tensor_from_ptr = lambda address, size, _: view(size, torch.uint8)
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda host: view(host.shape, host.dtype)


def install_sleep():
    """Fake tensors have no addresses, so sleep mode's pools stay empty: only the KV cache goes."""
    from vllm.device_allocator import cumem

    empty = contextlib.nullcontext((SimpleNamespace(snapshot=list), None))
    cumem.cumem_available = True
    cumem.CuMemAllocator._use_memory_pool_with_allocator = lambda _: empty
