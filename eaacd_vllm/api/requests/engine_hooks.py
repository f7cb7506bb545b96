"""Patches that validate each request before it reaches the engine, on a server or offline."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.logprobs import create_prompt_logprobs
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.logprobs import LogprobsProcessor

from eaacd_vllm.api.replies import answers
from eaacd_vllm.api.replies.counting import count_steps
from eaacd_vllm.api.requests.admission import (
    DOCUMENTS_KEY,
    Admission,
    as_bad_request,
    refuse_our_methods,
)
from eaacd_vllm.api.requests.passages import Truncated
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.messages import Admitted, server_options
from eaacd_vllm.observers import metrics
from eaacd_vllm.upstream.patching import check, patch

BEAM_XARGS = "eaacd_xargs"  # an attribute of `BeamSearchParams`, which has none for them
ADMITTED = "eaacd_admitted"  # a key of a rendered prompt that a route has already had admitted
_ADMISSION = "_eaacd_admission"


def patch_requests() -> None:
    check("leave_cached_context_unscored", "ask_about_truncation")
    patch(set_up_answers)
    patch(note_truncation)
    patch(admit_request)
    patch(keep_beam_search_plain)
    patch(expect_cached_context)


def admission_of(processor: InputProcessor) -> Admission | None:
    """One per engine; None without `--decoding`."""
    if not hasattr(processor, _ADMISSION):
        setattr(processor, _ADMISSION, new_admission(processor.vllm_config, processor.tokenizer))
    return getattr(processor, _ADMISSION)


def new_admission(config: VllmConfig, tokenizer: Any = None) -> Admission | None:
    server = server_options(config.additional_config)
    return None if server is None else Admission(server, config, tokenizer)


def admit(
    processor: InputProcessor,
    params: Any,
    prompt: Sequence[int],
    sender: Any = None,
    has_media: bool = False,
) -> Admitted | None:
    """None if the request is not ours to decode."""
    admission = admission_of(processor)
    beam = isinstance(params, BeamSearchParams)
    xargs = getattr(params, BEAM_XARGS if beam else "extra_args", None)
    with as_bad_request():
        if admission is None:
            refuse_our_methods(xargs)
        elif beam:
            admission.check_beam_search(xargs)
        elif isinstance(params, SamplingParams):
            return admission.admit(params, prompt, sender, has_media)
    return None


def stock_options(switches: Sequence[str]) -> dict[str, str]:
    """Those of stock vLLM, whatever the server's defaults."""
    return {"decoding": PLAIN} | dict.fromkeys(switches, "off")


def set_up_answers(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    if admission := admission_of(self.input_processor):
        answers.read_with(self.output_processor, admission)
        name = self.model_config.served_model_name
        count_steps(self.output_processor, name, admission.server.methods)


def note_truncation(apply: Any, self: Any, tokenizer: Any, prompt: Any) -> Any:
    """A tokenizer may have cut the text already, so a prompt at the limit counts as cut."""
    prompt = apply(self, tokenizer, prompt)
    if tokens := prompt.get("prompt_token_ids"):
        kept = self._truncation_slice(tokenizer, len(tokens) + 1)
        if kept is not None:
            prompt["prompt_token_ids"] = Truncated(tokens, lost_start=kept.start < 0)
    return prompt


def admit_request(
    process: Any, self: InputProcessor, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    admitted = prompt.pop(ADMITTED, None) if isinstance(prompt, dict) else None
    request = process(self, request_id, prompt, *args, **kwargs)
    params, tokens = request.sampling_params, request.prompt_token_ids or ()
    if isinstance(tokens, Truncated):
        request.prompt_token_ids = list(tokens)
    if not isinstance(admitted, Admitted):
        admitted = admit(self, params, tokens, has_media=bool(request.mm_features))
    if admitted is None or (admission := admission_of(self)) is None:
        return request

    options = admitted.options
    scores_every_row = params.prompt_logprob_token_ids is None and not params.prompt_logprob_start
    if params.prompt_logprobs is not None and options.score_from and scores_every_row:
        # To the scheduler, this is how far the prefix cache may be read.
        params.prompt_logprob_start = max(0, min(options.score_from, len(tokens) - 1) - 1)
        params.skip_reading_prefix_cache = False
        admitted.reads_cached_context = True
    params.extra_args = {k: v for k, v in (params.extra_args or {}).items() if k != DOCUMENTS_KEY}
    admitted.attach(params)
    if admitted.read_back:
        # Only these make the scheduler stop reading the prefix cache where the message starts.
        params.prompt_logprobs, params.skip_reading_prefix_cache = 0, False
        params.prompt_logprob_start = admitted.read_back[0]
        return request
    request.cache_salt = admission.cache_salt(options, request.cache_salt)
    name = self.model_config.served_model_name
    metrics.counter("requests", name, options.decoding).inc()
    if admitted.lacks_passage:
        metrics.counter("unjudged_requests", name, options.decoding).inc()
    meant = (params.extra_args or {}).get("decoding", admission.server.defaults.decoding)
    if meant != options.decoding:
        metrics.counter("requests_without_passage", name, meant).inc()
    return request


def keep_beam_search_plain(
    configure: Any, self: BeamSearchParams, step: SamplingParams, config: VllmConfig
) -> None:
    """Beam search sends one request per step, which would get the server's default method."""
    if (admission := new_admission(config)) is not None:
        with as_bad_request():
            admission.check_beam_search(getattr(self, BEAM_XARGS, None))
        step.extra_args = stock_options(admission.server.switches)
    configure(self, step, config)


def expect_cached_context(from_new_request: Any, tokenizer: Any, request: Any) -> Any:
    admitted = Admitted.of(request.sampling_params)
    if admitted is None or not admitted.reads_cached_context:
        return from_new_request(tokenizer, request)
    processor = from_new_request.__func__(_CachedContextLogprobs, tokenizer, request)
    processor.prompt_len = len(request.prompt_token_ids)
    processor.flat = request.sampling_params.flat_logprobs
    return processor


class _CachedContextLogprobs(LogprobsProcessor):
    """Leaves null only what the prefix cache supplied: the rows that the worker did not send."""

    prompt_len: int
    flat: bool

    def _update_prompt_logprobs(self, tensors: Any) -> None:
        self.prompt_logprobs = create_prompt_logprobs(self.flat)
        for _ in range(self.prompt_len - 1 - len(tensors.logprobs)):
            self.prompt_logprobs.append(None)
        super()._update_prompt_logprobs(tensors)
