"""Gives a request without a temperature the one that its observers ask for.

vLLM fills in its own defaults before admission sees a request, so all of this runs earlier.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api.requests.admission import Admission, Xargs, admission_of, admissions
from eaacd_vllm.errors import UserError

# Only `SamplingParams` that were given no temperature hold this very object; a caller's 1.0 is
# another one. Nothing else tells the two apart.
_NOT_GIVEN = SamplingParams().temperature


def _defaults(
    admission: Admission | None, xargs: Xargs, n: int, given: float | None = None
) -> dict[str, float]:
    """Those that replace the server's, unless the request has `given` another temperature."""
    if admission is None or not admission.server.switches:
        return {}
    try:
        options = admission.server.for_request(xargs)
    except UserError:  # admission reports it
        return {}
    for name, observer in admission.observers.items():
        if (wanted := observer.default_temperature(options)) is None or given not in (None, wanted):
            continue
        if n > 1 and not wanted and given is None:
            raise VLLMValidationError(
                f"{name}={getattr(options, name)} makes the default temperature 0, at which "
                f"all {n} answers would be the same; set temperature, or n=1."
            )
        # That temperature stands alone, and a model's generation_config.json may set the others.
        return {"temperature": wanted, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    return {}


def default_temperature_of_body(
    convert: Any, self: Any, max_tokens: int, defaults: Any = None
) -> SamplingParams:
    """Completions, chats and responses. vLLM turns the other APIs' requests into chats."""
    # A body cannot reach its server, but an API process has only one engine.
    admission = next(reversed([*admissions.values()]), None)
    ours = _defaults(admission, self.vllm_xargs, getattr(self, "n", 1) or 1, self.temperature)
    return convert(self, max_tokens, {**(defaults or {}), **ours})


def default_temperature_of_llm(get_defaults: Any, self: Any) -> SamplingParams:
    """`LLM.generate` with no `SamplingParams` at all."""
    params = get_defaults(self)
    for name, value in _defaults(admission_of(self.llm_engine), None, params.n).items():
        setattr(params, name, value)
    return params


def missing_temperature(admission: Admission, params: SamplingParams) -> float | None:
    """For `SamplingParams` that a caller built, offline or on a route that takes them whole."""
    if params.temperature is not _NOT_GIVEN:
        return None
    return _defaults(admission, params.extra_args, params.n).get("temperature")
