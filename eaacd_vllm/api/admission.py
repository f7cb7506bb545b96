"""Decides whether a request can be served, and with which options."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api import passages
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.models import checkpoint_name, model_shape, needs
from eaacd_vllm.models.observers import offered_observers
from eaacd_vllm.observers.base import Asked, Observer
from eaacd_vllm.options import MARKS, METHOD_NAMES, Options, ServerOptions

EXPLAIN_KEY = "eaacd_trace"
Xargs = Mapping[str, Any] | None


@contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise VLLMValidationError(str(error)) from None


def refuse_our_methods(xargs: Xargs) -> None:
    """Without `--decoding`, a plain answer would pass for the method's."""
    method = (xargs or {}).get("decoding")
    if method != PLAIN and method in METHOD_NAMES:
        raise UserError(
            f"decoding must be plain on this server; {method} needs --decoding at start-up."
        )


def scores_prompt(params: SamplingParams) -> bool:
    return params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None


def as_asked(admitted: Admitted, params: SamplingParams, prompt: Sequence[int]) -> Asked:
    return Asked(
        admitted.options,
        prompt,
        params.temperature,
        truncates=params.top_k > 0 or params.top_p < 1 or params.min_p > 0,
        only_scores=scores_prompt(params) and params.max_tokens == 1,  # also echo's max_tokens=0
        explained=admitted.explained,
        marked=admitted.marked,
        passages=admitted.passages,
    )


class Admission:
    def __init__(self, server: ServerOptions, config: VllmConfig, tokenizer: Any = None) -> None:
        """Raises `UserError` if the server's options do not suit this model."""
        self.server, self.model_config, self.tokenizer = server, config.model_config, tokenizer
        self.model = checkpoint_name(config.model_config)
        self.shape = model_shape(config.model_config)
        needs.check_offers(server, self.shape, self.model)
        self.methods = offered_methods(self.shape, server)
        self.observers = offered_observers(config, server)
        for observer in self.observers.values():
            observer.check_server()
        self._check(Asked(server.for_request(None), prompt=()))
        # Only the explain route knows one of these; from anyone else its key is a misspelling.
        self.explain_tickets: set[str] = set()
        self._reencoded: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # tokens, by sender
        self._salt = secrets.token_hex(8)

    def admit(self, params: SamplingParams, prompt: Sequence[int], sender: Any = None) -> Admitted:
        """The prompts of one `sender` share `max_reencode_tokens`; None stands alone."""
        xargs = dict(params.extra_args or {})
        ticket = xargs.get(EXPLAIN_KEY)
        if explained := isinstance(ticket, str) and ticket in self.explain_tickets:
            del xargs[EXPLAIN_KEY]
        options, found = self._with_passages(xargs, prompt, explained)
        if explained:
            options = options.model_copy(update=options.declaration.traced)
        observers = self._wanting(options, explained)
        admitted = Admitted(
            options=options.model_copy(update=dict.fromkeys(MARKS)),
            observers=[observer.name for observer in observers],
            explained=explained,
            marked=found.marked,
            passages=found.passages if any(o.reads_passages for o in observers) else [],
        )
        self._check(as_asked(admitted, params, prompt))
        if options.declaration.shadow_of(options) == "reencode":
            self._check_reencode(options, params, len(prompt), sender)
        return admitted

    def check_beam_search(self, xargs: Xargs) -> None:
        options = self.server.for_request(xargs)
        if options.decoding != PLAIN or options.cutoff:
            raise UserError(
                f"use_beam_search needs decoding=plain and no plausibility, not {options.decoding}."
            )
        for name in self.server.switches:
            if (mode := getattr(options, name)) != "off":
                raise UserError(f"use_beam_search needs {name}=off, not {mode}.")

    def cache_salt(self, options: Options, salt: str | None) -> str | None:
        weak_model = options.declaration.cache_salt(options)
        return salt if weak_model is None else f"{self._salt}:{weak_model}:{salt or ''}"

    def _wanting(self, options: Options, explained: bool) -> list[Observer]:
        return [each for each in self.observers.values() if each.wants(options, explained)]

    def _with_passages(
        self, xargs: Mapping[str, Any], prompt: Sequence[int], explained: bool
    ) -> tuple[Options, passages.Found]:
        """The options that this prompt is decoded with, and its passages if anything reads them."""
        options, found = self.server.for_request(xargs), passages.Found([], [])
        needed = options.declaration.passage
        if not (needed or any(o.reads_passages for o in self._wanting(options, explained))):
            return options, found
        text, tag, spans = (getattr(options, key) for key in MARKS)
        own_tag = "passage_tag" in xargs
        try:
            found = passages.find(prompt, self.tokenizer, text, tag, spans, must_close=own_tag)
        except UserError:
            if needed or not explained:  # a trace only shows them, and does without
                raise
        if found.marked or not needed:
            return options, found
        if "decoding" in xargs:
            cause = f"the prompt has no <{tag}>" if tag else f"set one of {', '.join(MARKS)}"
            raise UserError(
                f"decoding={options.decoding} needs a passage, and nothing is marked: {cause}."
            )
        return self.server.for_request({**xargs, "decoding": PLAIN}), found

    def _check(self, asked: Asked) -> None:
        self.methods[asked.options.decoding].check(asked.options)
        needs.check_shadow(asked.options, self.shape)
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
