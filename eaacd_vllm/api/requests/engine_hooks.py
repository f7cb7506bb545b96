"""Our hooks on vLLM's engine, on a server or offline: each request is admitted on its way in, and
read on its way out."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isasyncgen
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

from eaacd_vllm.api.replies.collecting import Collector, NotingSteps, collect_offline
from eaacd_vllm.api.replies.counting import count_steps
from eaacd_vllm.api.requests import cached_context, rendering
from eaacd_vllm.api.requests.admission import (
    Admission,
    admission_of,
    admissions,
    as_http_error,
    check_beam_search,
    require_stock,
)
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.api.requests.temperature import missing_temperature
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import server_options
from eaacd_vllm.observers import metrics
from eaacd_vllm.options import STOCK
from eaacd_vllm.upstream.patching import check, patch

BEAM_XARGS = "eaacd_xargs"  # an attribute of `BeamSearchParams`, which has none for them

# vLLM takes a request apart as it adds it. Its number, in `extra_args`, leads back to the whole.
_NUMBER = "eaacd_request_number"
_numbers = itertools.count()
_being_added: dict[int, ApiRequest] = {}

_running_offline: WeakKeyDictionary[Any, dict[str, ApiRequest]] = WeakKeyDictionary()  # by engine


def patch_engine(decodes: bool) -> None:
    """`decodes` is false without `--decoding`."""
    patch(admit_request)
    if decodes:
        check("ask_about_truncation", "read_observers_numbers", "wake_collector")
        check("keep_deltas_apart", "leave_cached_context_unscored")
        patch(rendering.note_cut, rendering.note_cut_async, rendering.note_offline_chat)
        patch(set_up_engine, add_request, add_offline_request, keep_beam_search_plain)
        patch(note_steps, read_offline_outputs, cached_context.expect_cached_context)


def set_up_engine(init: Any, self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    """Observers start first, so that one which cannot does so before the weights load."""
    if (server := server_options(vllm_config.additional_config)) is None:
        return init(self, vllm_config, *args, **kwargs)
    admission = Admission(server, vllm_config)
    for observer in admission.observers.values():
        observer.start("cuda" if current_platform.is_cuda() else "cpu")
    init(self, vllm_config, *args, **kwargs)
    admission.tokenizer = self.input_processor.tokenizer
    admissions[self.input_processor] = admission
    count_steps(self.output_processor, self.model_config.served_model_name, server.methods)


@contextmanager
def _adding(engine: Any, prompt: Any, params: Any) -> Iterator[tuple[ApiRequest, Any]]:
    request, number = ApiRequest.taken_from(prompt), next(_numbers)
    if (admission := admission_of(engine)) and isinstance(params, SamplingParams):
        params = copy.copy(params)
        if (temperature := missing_temperature(admission, params)) is not None:
            params.temperature, request.asked = temperature, None  # so it is admitted anew
        if not isasyncgen(prompt):  # which is many requests, and `admit_request` takes each alone
            params.extra_args = {**(params.extra_args or {}), _NUMBER: number}
    _being_added[number] = request
    try:
        yield request, params
    finally:
        del _being_added[number]


async def add_request(
    add: Any, self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    with _adding(self, prompt, params) as (request, params):
        request.streams = params.output_kind == RequestOutputKind.DELTA
        request.may_get_deltas = True
        queue = await add(self, request_id, prompt, params, *args, **kwargs)
    is_read = request.observers and not request.read_back  # whose route needs only its numbers
    return Collector(queue, request, self) if is_read else queue


def add_offline_request(
    add: Any, self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    with _adding(self, prompt, params) as (request, params):
        added = add(self, request_id, prompt, params, *args, **kwargs)
    if request.observers:
        _running_offline.setdefault(self, {})[request_id] = request
    return added


def read_offline_outputs(step: Any, self: Any) -> list[Any]:
    running = _running_offline.get(self, {})
    return [
        collect_offline(request, out) if (request := running.pop(out.request_id, None)) else out
        for out in step(self)
    ]


def admit_request(
    process: Any, self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    """A route has admitted its requests already, since a stream's status line cannot wait."""
    engine_request = process(self, request_id, prompt, *args, **kwargs)
    if (params := engine_request.sampling_params) is None:
        return engine_request
    xargs = dict(params.extra_args or {})
    added = _being_added.get(xargs.pop(_NUMBER, None))
    request, tokens = added or ApiRequest(), engine_request.prompt_token_ids or ()
    with as_http_error():
        if (admission := admissions.get(self)) is None:
            require_stock(xargs)
            return engine_request
        if request.asked is None:
            adapter, has_media = engine_request.lora_request, bool(engine_request.mm_features)
            admission.admit(request, xargs, params, tokens, adapter, has_media)
        if request.observers and not added:
            name = request.observers[0].name
            raise UserError(f"{name} needs a whole prompt, given to generate(); set {name}=off.")

    request.engine_request, admitted = engine_request, request.for_workers()
    cached_context.limit_cache_hit(admitted, params, len(tokens))
    admitted.attach(params)
    if request.observers:
        in_deltas = request.streams or (request.may_get_deltas and request.reads_text)
        params.output_kind = RequestOutputKind.DELTA if in_deltas else RequestOutputKind.FINAL_ONLY
    if not request.read_back:
        options, name = admitted.options, self.model_config.served_model_name
        engine_request.cache_salt = admission.cache_salt(options, engine_request.cache_salt)
        metrics.counter("requests", name, options.decoding).inc()
        if (meant := xargs.get("decoding", admission.server.defaults.decoding)) != options.decoding:
            metrics.counter("requests_without_passage", name, meant).inc()
    return engine_request


def note_steps(add: Any, self: Any, engine_request: Any, *args: Any, **kwargs: Any) -> None:
    """Called for each choice of a request, before the engine hears of any."""
    add(self, engine_request, *args, **kwargs)
    xargs = getattr(engine_request.sampling_params, "extra_args", None) or {}
    if (request := _being_added.get(xargs.get(_NUMBER, -1))) and request.observers:
        state = self.request_states[engine_request.request_id]
        request.engine_ids[state.request_index] = state.request_id
        stock = state.logprobs_processor
        state.logprobs_processor = NotingSteps(stock, request, state.request_index)
        if state.queue is not None:
            state.queue.aggregate = state.output_kind == RequestOutputKind.DELTA


def keep_beam_search_plain(
    configure: Any, self: BeamSearchParams, step: SamplingParams, config: VllmConfig
) -> None:
    """Beam search sends one request per step, which would get the server's default method."""
    if (server := server_options(config.additional_config)) is not None:
        with as_http_error():
            check_beam_search(server, getattr(self, BEAM_XARGS, None))
        step.extra_args = dict(STOCK)
    configure(self, step, config)
