"""Patches of vLLM's routes, which refuse a bad request while it can still get a status of 400."""

import asyncio
from typing import Any

from vllm.sampling_params import BeamSearchParams, SamplingParams

from eaacd_vllm.api.replies import formats, parsers
from eaacd_vllm.api.requests.admission import DOCUMENTS_KEY, Documents, as_bad_request
from eaacd_vllm.api.requests.bodies import check_bodies, refuse_dropped_options
from eaacd_vllm.api.requests.engine_hooks import (
    ADMITTED,
    BEAM_XARGS,
    admission_of,
    admit,
    stock_options,
)
from eaacd_vllm.api.routes.attach import attach_routes
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted
from eaacd_vllm.observers import observer_declarations
from eaacd_vllm.upstream.patching import patch


def patch_routes(decodes: bool) -> None:
    """`decodes` is false without `--decoding`."""
    patch(admit_before_streaming)
    patch(admit_response_before_streaming)
    patch(keep_beam_search_options)
    patch(attach_our_routes)
    if decodes:
        patch(refuse_stray_options)
        patch(score_labels_plainly)
        patch(parsers.lend_parser)
        patch(pass_documents_on)
        formats.patch_replies()


def _admit_early(serving: Any, prompt: Any, params: Any, sender: Any) -> Admitted | None:
    """A stream's status line is sent before the engine's own admission runs."""
    if not isinstance(params, SamplingParams | BeamSearchParams):
        return None
    if isinstance(prompt, dict) and ADMITTED in prompt:
        return prompt[ADMITTED]
    processor = serving.engine_client.input_processor
    ours = admission_of(processor)
    tokens = serving._extract_prompt_components(prompt).token_ids if ours else None
    has_media = isinstance(prompt, dict) and bool(prompt.get("mm_placeholders"))
    admitted = admit(processor, params, tokens or (), sender, has_media)
    if admitted and isinstance(prompt, dict):
        prompt[ADMITTED] = admitted  # so that its passages are searched for once
    return admitted


def admit_before_streaming(
    log: Any, self: Any, request_id: str, inputs: Any, params: Any, lora_request: Any
) -> None:
    """One task logs all of a request's prompts, before any of them runs."""
    if hasattr(self, "engine_client"):
        _admit_early(self, inputs, params, asyncio.current_task())
    log(self, request_id, inputs, params, lora_request)


def admit_response_before_streaming(generate: Any, self: Any, **kwargs: Any) -> Any:
    """This route logs its prompt only once the stream has begun."""
    params = kwargs["sampling_params"]
    admitted = _admit_early(self, kwargs["engine_input"], params, None)
    admission = admission_of(self.engine_client.input_processor)
    if self.use_harmony and admitted and admission:
        # Its reply is built from tokens, and a declined one has none.
        for name in admitted.observers:
            if admission.observers[name].may_hold(admission.as_asked(admitted, params, ())):
                mode = getattr(admitted.options, name)
                with as_bad_request():
                    raise UserError(f"For this model, {name}={mode} needs /v1/chat/completions.")
    return generate(self, **kwargs)


def score_labels_plainly(make: Any, extra_args: Any = None, **fields: Any) -> SamplingParams:
    """These routes have no options, and a label outside a method's cut-off would have no score."""
    switches = [name for name, declared in observer_declarations().items() if declared.options]
    return make(extra_args=(extra_args or {}) | stock_options(switches), **fields)


def keep_beam_search_options(convert: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    params = convert(self, *args, **kwargs)
    setattr(params, BEAM_XARGS, self.vllm_xargs)
    return params


def refuse_stray_options(convert: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """For `vllm run-batch`, whose requests pass no route's check."""
    with as_bad_request():
        refuse_dropped_options(self.model_extra or {}, "This request")
    return convert(self, *args, **kwargs)


def pass_documents_on(convert: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    params = convert(self, *args, **kwargs)
    if self.documents:
        params.extra_args = {**(params.extra_args or {}), DOCUMENTS_KEY: Documents(self.documents)}
    return params


def attach_our_routes(attach: Any, app: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM's own hook for routes loads only plugins that VLLM_PLUGINS names."""
    if decodes := "decoding" in (app.state.args.additional_config or {}):
        attach_routes(app, lambda: admission_of(app.state.engine_client.input_processor))
    check_bodies(app, decodes)
    attach(app, *args, **kwargs)
