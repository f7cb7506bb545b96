"""Our hooks on vLLM's routes, which refuse a bad request while it can still get a status of 400."""

import asyncio
from typing import Any

from vllm.sampling_params import BeamSearchParams, SamplingParams

from eaacd_vllm.api.replies import formats
from eaacd_vllm.api.requests import rendering, temperature
from eaacd_vllm.api.requests.admission import (
    admission_of,
    as_http_error,
    check_beam_search,
    require_stock,
)
from eaacd_vllm.api.requests.bodies import check_bodies, refuse_dropped_options
from eaacd_vllm.api.requests.engine_hooks import BEAM_XARGS
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.api.routes.attach import attach_routes
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import metrics
from eaacd_vllm.options import STOCK
from eaacd_vllm.upstream import serving
from eaacd_vllm.upstream.parsers import RouteParser
from eaacd_vllm.upstream.patching import patch


def patch_routes(decodes: bool) -> None:
    """`decodes` is false without `--decoding`."""
    patch(admit_before_streaming, admit_response_before_streaming)
    patch(keep_beam_search_options, attach_our_routes)
    if decodes:
        serving.check_names()
        patch(refuse_stray_options, temperature.default_temperature_of_body, score_labels_plainly)
        patch(rendering.note_completion, rendering.note_response)
        patch(rendering.note_chat, rendering.note_chat_batch)
        patch(report_self_check)
        formats.patch_replies()


def _admit_early(route: Any, prompt: Any, params: Any, adapter: Any, sender: Any) -> ApiRequest:
    """A stream's status line is sent before the engine's own admission runs."""
    request, admission = ApiRequest.on(prompt), admission_of(route.engine_client)
    xargs = getattr(params, BEAM_XARGS, None) or getattr(params, "extra_args", None) or {}
    with as_http_error():
        if admission is None:
            require_stock(xargs)
        elif isinstance(params, BeamSearchParams):
            check_beam_search(admission.server, xargs)
        elif isinstance(params, SamplingParams) and request.asked is None:
            tokens = route._extract_prompt_components(prompt).token_ids or ()
            has_media = isinstance(prompt, dict) and bool(prompt.get("mm_placeholders"))
            request.parser = RouteParser.of(route, request.body)
            admission.admit(request, xargs, params, tokens, adapter, has_media, sender)
    return request


def admit_before_streaming(
    log: Any, self: Any, request_id: str, inputs: Any, params: Any, lora_request: Any
) -> None:
    """One task logs all of a request's prompts, before any of them runs."""
    if hasattr(self, "engine_client") and isinstance(params, SamplingParams | BeamSearchParams):
        _admit_early(self, inputs, params, lora_request, asyncio.current_task())
    log(self, request_id, inputs, params, lora_request)


def admit_response_before_streaming(generate: Any, self: Any, **kwargs: Any) -> Any:
    """This route logs its prompt only once the stream has begun."""
    prompt, params = kwargs["engine_input"], kwargs["sampling_params"]
    request = _admit_early(self, prompt, params, kwargs.get("lora_request"), None)
    for observer in request.observers if self.use_harmony else ():
        # Its reply is built from tokens, and its built-in tools' turns are rendered out of sight.
        assert request.asked is not None
        runs_tools = bool(kwargs["context"].available_tools)
        if observer.may_hold(request.asked) or (observer.reads_text and runs_tools):
            option = f"{observer.name}={getattr(request.asked.options, observer.name)}"
            with as_http_error():
                raise UserError(f"For this model, {option} needs /v1/chat/completions.")
    return generate(self, **kwargs)


def score_labels_plainly(make: Any, extra_args: Any = None, **fields: Any) -> SamplingParams:
    """These routes have no options, and a label outside a method's cut-off would have no score."""
    return make(extra_args=(extra_args or {}) | STOCK, **fields)


def keep_beam_search_options(convert: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    params = convert(self, *args, **kwargs)
    setattr(params, BEAM_XARGS, self.vllm_xargs)
    return params


def refuse_stray_options(convert: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """For `vllm run-batch`, whose requests pass no route's check."""
    with as_http_error():
        refuse_dropped_options(self.model_extra or {}, "This request")
    return convert(self, *args, **kwargs)


def attach_our_routes(attach: Any, app: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM's own hook for routes loads only plugins that VLLM_PLUGINS names."""
    if decodes := "decoding" in (app.state.args.additional_config or {}):
        attach_routes(app)
    check_bodies(app, decodes)
    attach(app, *args, **kwargs)


async def report_self_check(build: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
    """The workers have checked themselves by the time that the routes are built."""
    await build(engine, *args, **kwargs)
    if admission_of(engine):
        failed = any(await engine.collective_rpc("self_check_failed"))
        metrics.self_check_failed().labels(engine.model_config.served_model_name).set(failed)
