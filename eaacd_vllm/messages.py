"""What passes between the API process and the workers. Imports neither vLLM nor PyTorch."""

from importlib.metadata import version
from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel

from eaacd_vllm.options import Options, ServerOptions
from eaacd_vllm.risk import RiskModel

_SERVER_KEY = "eaacd"
_REQUEST_KEY = "eaacd_admitted"  # clients cannot forge it: unknown `eaacd_*` keys are refused


def with_server_options(additional_config: dict[str, Any], server: ServerOptions) -> dict[str, Any]:
    """`additional_config` keys vLLM's compile cache, so with this entry a model compiled without
    our taps, or with another release's, is never loaded. The risk file is read once, here."""
    entry = {"release": version("eaacd-vllm"), **server.model_dump(mode="json")}
    if (path := server.startup.risk_model) is not None:
        entry["risk"] = RiskModel.load(path).model_dump(mode="json", exclude={"fitted_on"})
    return {**additional_config, _SERVER_KEY: entry}


def server_options(additional_config: Any) -> ServerOptions | None:
    """None without `--decoding`."""
    entry = additional_config.get(_SERVER_KEY) if isinstance(additional_config, dict) else None
    return None if entry is None else ServerOptions.model_validate(entry)


def risk_model(additional_config: dict[str, Any]) -> RiskModel | None:
    entry = additional_config[_SERVER_KEY].get("risk")
    return None if entry is None else RiskModel.model_validate(entry)


class Admitted(BaseModel):
    """A request that passed validation. Workers act on nothing else, so they never refuse one."""

    options: Options
    passage: list[tuple[int, int]] = []  # the spans of prompt tokens that are marked
    trace: tuple[str, str] | None = None  # the trace's id, and the request id of its prompt
    reads_cached_context: bool = False  # `score_from` let the prefix cache supply some rows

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


# One generated token; docs/explain.md describes each field. The API process adds the tokens' texts.
TraceEntry = TypedDict(
    "TraceEntry",
    {
        "token_id": int,
        "logprob": float,
        "plain_token_id": int,
        "plain_logprob": float,
        "lambda": float,
        "high_group": list[int],
        "low_groups": list[list[int]],
        "reliability": list[float],
        "penalties": list[float],
        "masked_positions": list[int],
        "logprob_without_passage": NotRequired[float],
        "probe": NotRequired[float],
        "hidden": NotRequired[bytes],  # float32 [risk_layers, D], which the API process averages
    },
)


class TracedSequence(TypedDict):
    prompt: str  # its request id
    sample: int  # of n
    entries: list[TraceEntry]


# What workers count for /metrics, by method, and what each counter means.
COUNTERS = {
    "tokens": "Generated tokens.",
    "skipped_tokens": "Generated tokens that took the plain logits, with no contrast computed.",
    "changed_tokens": "Generated tokens whose top choice is not the plain one.",
    "lambda": "Sum of lambda, the normalised entropy, over generated tokens.",
    "masked_tokens": "Context positions masked, summed over generated tokens not skipped.",
    "masked_rows": "Generated tokens whose mask was not empty.",
    "entropy_tokens": "Generated tokens that needed the per-expert entropies.",
    "shadow_tokens": "Tokens run through a second forward pass.",
}
