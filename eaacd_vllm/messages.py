"""What passes from the API process to the workers. Imports neither vLLM nor PyTorch."""

from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel

from eaacd_vllm.options import Options, ServerOptions

_SERVER_KEY = "eaacd"
_REQUEST_KEY = "eaacd_admitted"  # clients cannot forge it: unknown `eaacd_*` keys are refused

Span = tuple[int, int]  # from, to


def with_server_options(additional_config: dict[str, Any], server: ServerOptions) -> dict[str, Any]:
    """`additional_config` keys vLLM's compile cache, so with this entry a model compiled without
    our taps, or with another release's, is never loaded. Observers read their files once, here."""
    files = {d.name: resolve_name(d.implementation).load(server) for d in server.observers}
    entry = {"release": version("eaacd-vllm"), **server.model_dump(mode="json"), "files": files}
    return {**additional_config, _SERVER_KEY: entry}


def server_options(additional_config: Any) -> ServerOptions | None:
    """None without `--decoding`."""
    entry = additional_config.get(_SERVER_KEY) if isinstance(additional_config, dict) else None
    return None if entry is None else ServerOptions.model_validate(entry)


def observers_files(additional_config: dict[str, Any]) -> dict[str, Any]:
    return additional_config[_SERVER_KEY]["files"]


class Admitted(BaseModel):
    """What the workers get of a request. It has passed validation, so they never refuse one."""

    options: Options
    observers: list[str] = []  # those that want it
    marked: list[Span] = []  # the prompt tokens of every passage, wherever they occur
    reads_cached_context: bool = False  # `score_from` let the prefix cache supply some rows
    read_back: Span | None = None  # prompt tokens to observe, in place of generated ones

    def attach(self, params: Any) -> None:
        """To vLLM's `SamplingParams`."""
        params.extra_args = {
            **(params.extra_args or {}),
            _REQUEST_KEY: self.model_dump(mode="json"),
        }

    @classmethod
    def of(cls, params: Any) -> "Admitted | None":
        """None for vLLM's own warm-up requests."""
        entry = (params.extra_args or {}).get(_REQUEST_KEY) if params else None
        return cls.model_validate(entry) if isinstance(entry, dict) else None

    @staticmethod
    def reads_cache(params: Any) -> bool:
        """`reads_cached_context`, without the cost of validating the rest."""
        return (params.extra_args or {}).get(_REQUEST_KEY, {}).get("reads_cached_context", False)
