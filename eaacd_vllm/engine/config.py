"""What the front end tells the workers: the server's options, and each request's."""

import os
import re
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from vllm.config import ModelConfig, VllmConfig
from vllm.sampling_params import SamplingParams

from eaacd_vllm.methods.base import Shape
from eaacd_vllm.options import Options, ServerOptions

_SERVER_KEY = "eaacd"
_REQUEST_KEY = "eaacd_admitted"  # clients cannot forge it: unknown `eaacd_*` keys are refused


def with_server_options(additional_config: dict[str, Any], server: ServerOptions) -> dict[str, Any]:
    """`additional_config` keys vLLM's compile cache, so with this entry a model compiled without
    our taps, or with another release's, is never loaded."""
    entry = {"release": version("eaacd-vllm"), **server.model_dump(mode="json")}
    return {**additional_config, _SERVER_KEY: entry}


def server_options(config: VllmConfig) -> ServerOptions | None:
    """None without `--decoding`."""
    extra = config.additional_config
    entry = extra.get(_SERVER_KEY) if isinstance(extra, dict) else None
    return None if entry is None else ServerOptions.model_validate(entry)


def checkpoint_name(model: ModelConfig) -> str:
    """The same however it was given: offline, vLLM replaces a hub name by its cache folder."""
    if cached := re.search(r"models--([^/]+)/snapshots/\w+/?$", model.model):
        return cached[1].replace("--", "/")
    return os.path.abspath(model.model) if os.path.isdir(model.model) else model.model


def model_shape(model: ModelConfig) -> Shape:
    return Shape(
        layers=model.get_total_num_hidden_layers(),
        experts=model.get_num_experts(),
        top_k=model.hf_text_config.num_experts_per_tok,
        tied_embeddings=bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
    )


class Admitted(BaseModel):
    """A request that passed validation. Workers act on nothing else, so they never refuse one."""

    options: Options
    trace: tuple[str, str] | None = None  # the trace's id, and the request id of its prompt
    reads_cached_context: bool = False  # `score_from` let the prefix cache supply some rows

    def attach(self, params: SamplingParams) -> None:
        params.extra_args = {
            **(params.extra_args or {}),
            _REQUEST_KEY: self.model_dump(mode="json"),
        }

    @classmethod
    def of(cls, params: SamplingParams | None) -> "Admitted | None":
        """None for vLLM's own warm-up requests."""
        entry = (params.extra_args or {}).get(_REQUEST_KEY) if params else None
        return cls.model_validate(entry) if isinstance(entry, dict) else None
