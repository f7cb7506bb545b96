"""Decides whether a request can be served, and with which options."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api.requests import passages
from eaacd_vllm.api.requests.spelling import Spelling
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import Unavailable, UserError
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.models import checkpoint_name, model_shape, needs, setups
from eaacd_vllm.models.observers import offered_observers
from eaacd_vllm.observers.base import Asked, Observer
from eaacd_vllm.options import MARKS, STOCK, Options, ServerOptions

Xargs = Mapping[str, Any] | None

admissions: "WeakKeyDictionary[Any, Admission]" = WeakKeyDictionary()  # by vLLM's `InputProcessor`


def admission_of(engine: Any) -> "Admission | None":
    """None without `--decoding`."""
    return admissions.get(engine.input_processor)


@contextmanager
def as_http_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise VLLMValidationError(str(error)) from None
    except Unavailable as error:
        raise RetryableRequestError(str(error)) from None


def require_stock(xargs: Xargs) -> None:
    """Without `--decoding`, a plain and unjudged answer would pass for what was asked."""
    for key, stock in STOCK.items():
        value = (xargs or {}).get(key)
        if value != stock and value in get_args(Options.model_fields[key].annotation):
            raise UserError(
                f"{key} must be {stock} on this server; {value} needs --decoding at start-up."
            )


def scores_prompt(params: SamplingParams) -> bool:
    return params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None


def check_beam_search(server: ServerOptions, xargs: Xargs) -> None:
    options = server.for_request(xargs)
    if options.decoding != PLAIN or options.cutoff:
        raise UserError(
            f"use_beam_search needs decoding=plain and no plausibility, not {options.decoding}."
        )
    for name in server.switches:
        if (mode := getattr(options, name)) != "off":
            raise UserError(f"use_beam_search needs {name}=off, not {mode}.")


class Admission:
    def __init__(self, server: ServerOptions, config: VllmConfig) -> None:
        """Raises `UserError` if the server's options do not suit this model."""
        self.server, self.model_config = server, config.model_config
        self.tokenizer: Any = None  # set once the engine has one
        self.model = checkpoint_name(config.model_config)
        self.shape = model_shape(config.model_config)
        self._stops_reencode = setups.stops_reencode(config)
        needs.check_offers(server, self.shape, self.model)
        self.methods = offered_methods(self.shape, server)
        self.observers = offered_observers(config, server)
        for observer in self.observers.values():
            observer.check_server()
        readers = [name for name in server.switches if self.observers[name].reads_text]
        if readers and self.model_config.skip_tokenizer_init:
            raise UserError(f"{readers[0]} reads an answer's text; remove --skip-tokenizer-init.")
        self._check(Asked(server.for_request(None), prompt=()))
        self._reencoded: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # tokens, by sender
        self._salt = secrets.token_hex(8)

    def admit(
        self,
        request: ApiRequest,
        xargs: Mapping[str, Any],
        params: SamplingParams,
        prompt: Sequence[int],
        adapter: Any = None,
        has_media: bool = False,
        sender: Any = None,
    ) -> None:
        """Fills in `request`. `adapter` is vLLM's `LoRARequest`. The prompts of one `sender` share
        `max_reencode_tokens`; None stands alone."""
        asked = self._asked(request, xargs, params, prompt, adapter)
        self._check(asked)
        options = asked.options
        shadow = options.declaration.shadow_of(options)
        if has_media and shadow != "none" and scores_prompt(params):
            raise UserError(
                f"{options.decoding} cannot score a prompt with images, audio or video, since its "
                "shadow reads tokens; use decoding=plain."
            )
        if shadow == "reencode":
            self._check_reencode(options, params, len(prompt), sender)
        request.asked, request.observers = asked, self._wanting(options, asked.explained)
        request.tokenizer = self.tokenizer

    def admit_written(
        self,
        request: ApiRequest,
        observer: Observer,
        xargs: Mapping[str, Any],
        prompt: Sequence[int],
        adapter: Any = None,
    ) -> None:
        """The same for a message that is already written, which only `observer` reads. `prompt`
        comes before it, and is empty if the chat was not rendered."""
        self.server.for_request(xargs)
        plain = {**xargs, **STOCK, observer.name: xargs[observer.name], "plausibility": 0}
        asked = self._asked(request, plain, SamplingParams(), prompt, adapter)
        asked = replace(asked, is_written=True)
        observer.check(asked)
        request.asked, request.observers = asked, [observer]

    def cache_salt(self, options: Options, salt: str | None) -> str | None:
        weak_model = options.declaration.cache_salt(options)
        return salt if weak_model is None else f"{self._salt}:{weak_model}:{salt or ''}"

    def _wanting(self, options: Options, explained: bool) -> list[Observer]:
        return [each for each in self.observers.values() if each.wants(options, explained)]

    def _asked(
        self,
        request: ApiRequest,
        xargs: Mapping[str, Any],
        params: SamplingParams,
        prompt: Sequence[int],
        adapter: Any,
    ) -> Asked:
        options = self.server.for_request(xargs)
        documents = getattr(request.body, "documents", None) or ()
        found = self._find_passages(request, options, documents, prompt)
        if options.declaration.passage and not found.marked:
            if "decoding" in xargs:
                tag = options.passage_tag
                cause = f"the prompt has no <{tag}>...</{tag}>"
                cause = cause if tag else f"set one of {', '.join(MARKS)}"
                if documents:
                    cause = f"the chat template prints none of the documents, and {cause}"
                raise UserError(
                    f"decoding={options.decoding} needs a passage, and nothing is marked: {cause}."
                )
            options = self.server.for_request({**xargs, "decoding": PLAIN})  # it was only a default

        # Where tools are on offer, vLLM puts their grammar in the same field.
        offers_tools = request.parser is not None and request.parser.offers_tools
        return Asked(
            options,
            prompt,
            params.temperature,
            truncates=params.top_k > 0 or params.top_p < 1 or params.min_p > 0,
            only_scores=scores_prompt(params) and params.max_tokens == 1,  # or echo's max_tokens=0
            explained=request.explained,
            messages=request.messages,
            documents=documents,
            marked=found.marked,
            passages=found.passages,
            structured=params.structured_outputs is not None and not offers_tools,
            parses_reasoning=request.parser is not None and request.parser.finds_reasoning,
            text_of=lambda tokens: Spelling(self.tokenizer, tokens).decoded(),
            adapter=adapter and adapter.lora_name,
        )

    def _find_passages(
        self,
        request: ApiRequest,
        options: Options,
        documents: Sequence[Mapping[str, str]],
        prompt: Sequence[int],
    ) -> passages.Found:
        readers = [o for o in self._wanting(options, request.explained) if o.reads_passages]
        found = passages.Found([], [])
        if not (prompt and (options.declaration.passage or readers)):
            return found
        text, tag, spans = (getattr(options, key) for key in MARKS)
        try:
            found = passages.find(prompt, self.tokenizer, text, tag, spans, request.lost)
            if documents and not found.marked:
                found = passages.find_documents(prompt, self.tokenizer, documents)
        except UserError:
            # A trace only shows them, and does without.
            if options.declaration.passage or any(o.name in self.server.switches for o in readers):
                raise
        return found

    def _check(self, asked: Asked) -> None:
        self.methods[asked.options.decoding].check(asked.options)
        needs.check_shadow(asked.options, self.shape)
        declared = asked.options.declaration
        if self._stops_reencode and declared.shadow_of(asked.options) == "reencode":
            key = declared.shadow
            raise UserError(
                f"{key}=reencode does not work with {self._stops_reencode}; use {key}=query."
            )
        for observer in self._wanting(asked.options, asked.explained):
            observer.check(asked)

    def _check_reencode(
        self, options: Options, params: SamplingParams, prompt_len: int, sender: Any
    ) -> None:
        """One sequence of each length from `shortest` to `longest` may be run again, `n` times."""
        limits, key = self.server.startup, options.declaration.shadow
        first_scored = min(max(1, options.score_from), prompt_len)
        shortest = first_scored if scores_prompt(params) else prompt_len
        new_tokens = params.max_tokens or self.model_config.max_model_len - prompt_len
        longest = prompt_len + new_tokens - 1
        if longest > limits.max_reencode_len:
            raise UserError(
                f"{key}=reencode would run a sequence of {longest:,} tokens again, over "
                f"max_reencode_len ({limits.max_reencode_len:,}); use {key}=query, or lower "
                "max_tokens."
            )
        tokens = params.n * (shortest + longest) * (longest - shortest + 1) // 2
        if sender is not None:
            tokens = self._reencoded[sender] = self._reencoded.get(sender, 0) + tokens
        if tokens > limits.max_reencode_tokens:
            raise UserError(
                f"{key}=reencode could run {tokens:,} tokens again, over "
                f"max_reencode_tokens ({limits.max_reencode_tokens:,}); use {key}=query, "
                "lower max_tokens, send fewer prompts, or set score_from."
            )
