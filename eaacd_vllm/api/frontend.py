"""Hooks in the process that receives requests: validate each one before it reaches the engine."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.logprobs import create_prompt_logprobs
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.v1.engine import logprobs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine

from eaacd_vllm.api import metrics
from eaacd_vllm.api.admission import Admission, as_bad_request, refuse_our_methods
from eaacd_vllm.api.hooks import wrap
from eaacd_vllm.api.verdicts import judge_answers
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted, server_options

_ADMISSION = "_eaacd_admission"
_BEAM_XARGS = "eaacd_xargs"
_STOCK = {"decoding": PLAIN, "risk": "off"}  # whatever the server's defaults


def admission_of(processor: InputProcessor) -> Admission | None:
    """One per engine; None without `--decoding`."""
    if not hasattr(processor, _ADMISSION):
        setattr(processor, _ADMISSION, new_admission(processor.vllm_config, processor.tokenizer))
    return getattr(processor, _ADMISSION)


def new_admission(config: VllmConfig, tokenizer: Any = None) -> Admission | None:
    server = server_options(config.additional_config)
    return None if server is None else Admission(server, config, tokenizer)


def _admit(
    processor: InputProcessor, params: Any, prompt: Sequence[int], sender: Any = None
) -> Admitted | None:
    """None if the request is not ours to decode."""
    admission = admission_of(processor)
    beam = isinstance(params, BeamSearchParams)
    xargs = getattr(params, _BEAM_XARGS if beam else "extra_args", None)
    with as_bad_request():
        if admission is None:
            refuse_our_methods(xargs)
        elif beam:
            admission.check_beam_search(xargs)
        elif isinstance(params, SamplingParams):
            scored = (
                params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
            )
            new_tokens = params.max_tokens or processor.model_config.max_model_len - len(prompt)
            admitted = admission.admit(xargs, prompt, new_tokens, params.n, scored, sender)
            if admitted.options.risk != "off" and params.prompt_logprob_token_ids is not None:
                raise UserError("prompt_logprob_token_ids needs risk=off.")  # they share a field
            return admitted
    return None


@functools.cache
def hook_requests() -> None:
    """For servers and offline engines alike."""

    for engine in (LLMEngine, AsyncLLM):

        @wrap(engine, "__init__")
        def _(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            if (admission := admission_of(self.input_processor)) and admission.risk_model:
                name = self.model_config.served_model_name
                judge_answers(self.output_processor, admission.risk_model, name)
                if isinstance(self, AsyncLLM):
                    from eaacd_vllm.api.replies import hook_replies  # slow, and only for servers

                    hook_replies()

    @wrap(InputProcessor, "process_inputs")
    def _(process_inputs: Any, self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(self, *args, **kwargs)
        params, prompt = request.sampling_params, request.prompt_token_ids or ()
        admitted = _admit(self, params, prompt)
        if admitted is None or (admission := admission_of(self)) is None:
            return request

        options = admitted.options
        if trace_id := admission.trace_id(params.extra_args):
            admitted.trace = (trace_id, request.request_id)
        scores_every_row = (
            params.prompt_logprob_token_ids is None and not params.prompt_logprob_start
        )
        if params.prompt_logprobs is not None and options.score_from and scores_every_row:
            # To the scheduler, this is how far the prefix cache may be read.
            params.prompt_logprob_start = max(0, min(options.score_from, len(prompt) - 1) - 1)
            params.skip_reading_prefix_cache = False
            admitted.reads_cached_context = True
        admitted.attach(params)
        request.cache_salt = admission.cache_salt(options, request.cache_salt)
        name = self.model_config.served_model_name
        metrics.counter("requests", name, options.decoding).inc()
        meant = (params.extra_args or {}).get("decoding", admission.server.defaults.decoding)
        if meant != options.decoding:
            metrics.counter("requests_without_passage", name, meant).inc()
        return request

    @wrap(BeamSearchParams, "configure_logprobs")
    def _(configure: Any, self: BeamSearchParams, step: SamplingParams, config: VllmConfig) -> None:
        # Beam search sends one request per step, which would get the server's default method.
        if (admission := new_admission(config)) is not None:
            with as_bad_request():
                admission.check_beam_search(getattr(self, _BEAM_XARGS, None))
            step.extra_args = dict(_STOCK)
        configure(self, step, config)

    @wrap(logprobs.LogprobsProcessor, "from_new_request")
    def _(from_new_request: Any, tokenizer: Any, request: Any) -> Any:
        admitted = Admitted.of(request.sampling_params)
        if admitted is None or not admitted.reads_cached_context:
            return from_new_request(tokenizer, request)
        processor = from_new_request.__func__(_CachedContextLogprobs, tokenizer, request)
        processor.prompt_len = len(request.prompt_token_ids)
        processor.flat = request.sampling_params.flat_logprobs
        return processor


class _CachedContextLogprobs(logprobs.LogprobsProcessor):
    """Leaves null only what the prefix cache supplied: the rows that the worker did not send."""

    prompt_len: int
    flat: bool

    def _update_prompt_logprobs(self, tensors: Any) -> None:
        self.prompt_logprobs = create_prompt_logprobs(self.flat)
        for _ in range(self.prompt_len - 1 - len(tensors.logprobs)):
            self.prompt_logprobs.append(None)
        super()._update_prompt_logprobs(tensors)


@functools.cache
def hook_http() -> None:
    """A stream's status line is sent before `process_inputs` runs, so check earlier as well."""
    from vllm.entrypoints.generate.generative_scoring import serving as scoring
    from vllm.entrypoints.launchers import app as launcher
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.decisions import strategies
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
    from vllm.entrypoints.serve.engine.serving import BaseServing

    from eaacd_vllm.api.bodies import check_bodies
    from eaacd_vllm.api.routes import attach_routes

    def check(serving: Any, prompt: Any, params: Any, sender: Any) -> Admitted | None:
        if not isinstance(params, SamplingParams | BeamSearchParams):
            return None
        processor = serving.engine_client.input_processor
        ours = admission_of(processor)
        tokens = serving._extract_prompt_components(prompt).token_ids if ours else None
        return _admit(processor, params, tokens or (), sender)

    # One task logs all of a request's prompts, before any of them runs.
    @wrap(BaseServing, "_log_inputs")
    def _(
        log: Any, self: Any, name: str, inputs: Any, params: Any, *args: Any, **kwargs: Any
    ) -> None:
        if hasattr(self, "engine_client"):
            check(self, inputs, params, asyncio.current_task())
        log(self, name, inputs, params, *args, **kwargs)

    @wrap(OpenAIServingResponses, "_generate_with_builtin_tools")  # logs once the stream has begun
    def _(generate: Any, self: Any, **kwargs: Any) -> Any:
        admitted = check(self, kwargs["engine_input"], kwargs["sampling_params"], None)
        if self.use_harmony and admitted and admitted.options.risk == "decline":
            with as_bad_request():  # its reply is built from tokens, and a declined one has none
                raise UserError("For this model, risk=decline needs /v1/chat/completions.")
        return generate(self, **kwargs)

    # These routes have no options, and a label outside a method's cut-off would have no score.
    for route in (scoring, strategies):

        @wrap(route, "SamplingParams")
        def _(make: Any, extra_args: Any = None, **fields: Any) -> SamplingParams:
            return make(extra_args=(extra_args or {}) | _STOCK, **fields)

    for protocol in (CompletionRequest, ChatCompletionRequest):

        @wrap(protocol, "to_beam_search_params")
        def _(convert: Any, self: Any, *args: Any, **kwargs: Any) -> BeamSearchParams:
            params = convert(self, *args, **kwargs)
            setattr(params, _BEAM_XARGS, self.vllm_xargs)  # vLLM drops them
            return params

    # vLLM's own hook for routes loads only plugins that VLLM_PLUGINS names.
    @wrap(launcher, "attach_endpoint_plugins")
    def _(attach: Any, app: Any, *args: Any, **kwargs: Any) -> None:
        if decodes := "decoding" in (app.state.args.additional_config or {}):
            attach_routes(app, lambda: admission_of(app.state.engine_client.input_processor))
        check_bodies(app, decodes)
        attach(app, *args, **kwargs)
