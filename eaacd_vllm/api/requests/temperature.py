"""Gives a request without a temperature the one that its observers ask for.

vLLM fills in its own default before admission sees a request, so these patches run earlier.
"""

from collections.abc import Mapping
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api.requests.admission import Admission
from eaacd_vllm.api.requests.engine_hooks import admission_of
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream.patching import patch

# Only `SamplingParams` that were given no temperature hold this very object; a caller's 1.0 is
# another one. Nothing else tells the two apart.
_NOT_GIVEN = SamplingParams().temperature
# An observer's temperature stands alone: a model's generation_config.json may set these too.
_UNTRUNCATED = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
_routes_admission: Admission | None = None  # a request's body cannot reach its server


def patch_temperatures(serving: bool) -> None:
    """Call this after `patch_engine`, so that admission sees the temperature."""
    patch(default_temperature_of_params)
    if serving:
        patch(note_routes_admission)
        patch(default_temperature_of_body)
    else:
        patch(default_temperature_of_llm)


def note_routes_admission(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    global _routes_admission
    init(self, *args, **kwargs)
    _routes_admission = admission_of(self)


def _wanted(admission: Admission | None, xargs: Mapping[str, Any] | None, n: int) -> float | None:
    if admission is None or not admission.server.switches:
        return None
    try:
        options = admission.server.for_request(xargs)
    except UserError:  # admission reports it
        return None
    for name, observer in admission.observers.items():
        if (temperature := observer.default_temperature(options)) is not None:
            if n > 1 and not temperature:
                raise VLLMValidationError(
                    f"{name}={getattr(options, name)} makes the default temperature 0, at which "
                    f"all {n} answers would be the same; set temperature, or n=1."
                )
            return temperature
    return None


def default_temperature_of_body(
    convert: Any, self: Any, max_tokens: int, defaults: Any = None
) -> SamplingParams:
    """Completions, chats and responses. vLLM turns the other APIs' requests into chats."""
    if self.temperature is None:
        wanted = _wanted(_routes_admission, self.vllm_xargs, getattr(self, "n", 1) or 1)
        if wanted is not None:
            ours = _UNTRUNCATED | {"temperature": wanted}
            defaults = {**(defaults or {}), **ours}
    return convert(self, max_tokens, defaults)


def default_temperature_of_params(
    add: Any, self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """`SamplingParams` that a caller built, offline or on a route that takes them as they are."""
    if isinstance(params, SamplingParams) and params.temperature is _NOT_GIVEN:
        wanted = _wanted(admission_of(self), params.extra_args, params.n)
        if wanted is not None:
            params = params.clone()
            params.temperature = wanted
            ApiRequest.on(prompt).admitted = None  # a route admitted it at the other temperature
    return add(self, request_id, prompt, params, *args, **kwargs)


def default_temperature_of_llm(get_defaults: Any, self: Any) -> SamplingParams:
    """`LLM.generate` with no `SamplingParams` at all."""
    params = get_defaults(self)
    wanted = _wanted(admission_of(self.llm_engine), None, params.n)
    if wanted is not None:
        for name, value in (_UNTRUNCATED | {"temperature": wanted}).items():
            setattr(params, name, value)
    return params
