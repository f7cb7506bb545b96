"""A fallback platform, so that vLLM's own CUDA wheel serves on a machine without a GPU."""

import logging
import os
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

logger = logging.getLogger(f"vllm.{__name__}")

PCI_DEVICES = Path("/sys/bus/pci/devices")


def detect() -> str | None:
    """`vllm.platform_plugins` hook: claim the machine only if no other platform does.

    An out-of-tree platform outranks the built-in ones, CUDA included, and two of them are an
    error, so every other platform is asked first.
    """
    from vllm.platforms import builtin_platform_plugins

    if os.environ.get("EAACD_CPU_PLATFORM") == "0":
        return None
    if any(map(_claims, builtin_platform_plugins.values())):
        return None
    for plugin in entry_points(group="vllm.platform_plugins"):
        if plugin.module != __name__ and _claims(lambda plugin=plugin: plugin.load()()):  # type: ignore[misc]
            return None

    if _has_nvidia_gpu():
        logger.warning(
            "THIS HOST HAS AN NVIDIA GPU THAT vLLM CANNOT USE (check `nvidia-smi`), so "
            "eaacd-vllm is serving on the CPU, far more slowly. Set EAACD_CPU_PLATFORM=0 to "
            "fail instead."
        )
    # An empty CUDA_VISIBLE_DEVICES makes vLLM trust Triton and pick its GPU runner, which
    # only Triton's interpreter can run here.
    if os.environ.get("TRITON_INTERPRET") != "1":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return "eaacd_vllm.cpu.platform.TorchCpuPlatform"


def _claims(detect: Callable[[], str | None]) -> bool:
    try:
        return detect() is not None
    except Exception:  # vLLM, too, reads a failed detection as "absent"
        return False


def _has_nvidia_gpu() -> bool:
    """Whether the PCI bus lists one, which it does even when the driver is broken."""
    try:
        return any(
            (device / "vendor").read_text().strip() == "0x10de"
            and (device / "class").read_text().startswith("0x03")  # display controllers
            for device in PCI_DEVICES.iterdir()
        )
    except OSError:
        return False
