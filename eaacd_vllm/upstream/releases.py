"""The vLLM releases that work, and all that differs between them. No other file tests a version."""

from importlib.metadata import version
from typing import Any

from eaacd_vllm.errors import UserError

SUPPORTED = ("0.35", "0.36")  # oldest first, each with its patch releases

# The table of patches has the newest release's parameters. These are the older one's, by patch.
_OLDER_PARAMETERS = {"0.35": {"read_observers_numbers": "output"}}
# Patches that one release alone needs. Later ones keep their Triton top-k off the CPU themselves.
_ONLY_FOR = {"truncate_in_pytorch": "0.35"}


def installed() -> str:
    """Such as "0.36", for 0.36.0 and for 0.36.1+cu130."""
    return ".".join(version("vllm").split(".")[:2])


def is_supported() -> bool:
    return installed() in SUPPORTED


def check_release() -> None:
    if not is_supported():
        raise UserError(
            f"--decoding works with vLLM {' and '.join(SUPPORTED)}, but {version('vllm')} is "
            f'installed; install "vllm=={SUPPORTED[-1]}.*".'
        )


def needs(patch: str) -> bool:
    return _ONLY_FOR.get(patch, installed()) == installed()


def parameters_of(patch: str, newest: str) -> str:
    """The parameters that a patch's target has in the installed release."""
    return _OLDER_PARAMETERS.get(installed(), {}).get(patch, newest)


def is_unset(setting: Any) -> bool:
    """Whether vLLM has yet to choose this field of its configuration."""
    if installed() == "0.35":
        return setting is None
    from vllm.config.utils import is_runtime_default

    return is_runtime_default(setting)
