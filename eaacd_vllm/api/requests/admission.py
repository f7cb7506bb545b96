"""Decides whether a request can be served, and with which options."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api.replies import parsers
from eaacd_vllm.api.requests import passages
from eaacd_vllm.api.requests.spelling import TokenBytes
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted, Span
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.models import checkpoint_name, model_shape, needs, setups
from eaacd_vllm.models.observers import offered_observers
from eaacd_vllm.observers.base import Asked, Observer
from eaacd_vllm.options import MARKS, METHOD_NAMES, Options, ServerOptions

EXPLAIN_KEY = "eaacd_trace"
DOCUMENTS_KEY = "eaacd_documents"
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


class Documents(list[Mapping[str, str]]):
    """A chat request's `documents`. No client can send this type, so none can use its key."""


class Admission:
    def __init__(self, server: ServerOptions, config: VllmConfig, tokenizer: Any = None) -> None:
        """Raises `UserError` if the server's options do not suit this model."""
        self.server, self.model_config, self.tokenizer = server, config.model_config, tokenizer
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
        # Only the explain route knows one of these; from anyone else its key is a misspelling.
        self.explain_tickets: set[str] = set()
        self._reencoded: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # tokens, by sender
        self._salt = secrets.token_hex(8)

    def admit(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        sender: Any = None,
        has_media: bool = False,
    ) -> Admitted:
        """The prompts of one `sender` share `max_reencode_tokens`; None stands alone."""
        xargs = dict(params.extra_args or {})
        ticket = xargs.get(EXPLAIN_KEY)
        if explained := isinstance(ticket, str) and ticket in self.explain_tickets:
            del xargs[EXPLAIN_KEY]
        has_documents = isinstance(xargs.get(DOCUMENTS_KEY), Documents)
        documents = xargs.pop(DOCUMENTS_KEY) if has_documents else ()
        admitted = self._with_passages(xargs, documents, prompt, explained)
        parser = parsers.current()
        for_tools = parser is not None and parser.grammar_is_for_tools
        admitted.structured = params.structured_outputs is not None and not for_tools
        self._check(self.as_asked(admitted, params, prompt))
        options = admitted.options
        shadow = options.declaration.shadow_of(options)
        if has_media and shadow != "none" and scores_prompt(params):
            raise UserError(
                f"{options.decoding} cannot score a prompt with images, audio or video, since its "
                "shadow reads tokens; use decoding=plain."
            )
        if shadow == "reencode":
            self._check_reencode(options, params, len(prompt), sender)
        return admitted

    def admit_read_back(
        self,
        observer: str,
        xargs: Mapping[str, Any],
        documents: Sequence[Mapping[str, str]],
        prompt: Sequence[int],
        message: Span,
        adapter: Any,
    ) -> tuple[Admitted, Asked]:
        """Only `observer` reads the `message`, whose hidden states no method would change."""
        self.server.for_request(xargs)
        others = dict.fromkeys({*self.server.switches} - {observer}, "off")
        plain = {**xargs, **others, "decoding": PLAIN, "plausibility": 0}
        admitted = self._with_passages(plain, documents, prompt[: message[0]], explained=False)
        admitted.observers, admitted.read_back = [observer], message
        asked = self.as_asked(admitted, SamplingParams(), prompt[: message[0]], adapter)
        self.observers[observer].check(asked)
        return admitted, asked

    def as_asked(
        self, admitted: Admitted, params: SamplingParams, prompt: Sequence[int], adapter: Any = None
    ) -> Asked:
        """`adapter` is vLLM's `LoRARequest`."""

        def prompt_text() -> str:
            return b"".join(TokenBytes(self.tokenizer).pieces(prompt)).decode(errors="replace")

        return Asked(
            admitted.options,
            prompt,
            params.temperature,
            truncates=params.top_k > 0 or params.top_p < 1 or params.min_p > 0,
            only_scores=scores_prompt(params) and params.max_tokens == 1,  # or echo's max_tokens=0
            explained=admitted.explained,
            marked=admitted.marked,
            passages=admitted.passages,
            structured=admitted.structured,
            read_back=len(range(*admitted.read_back or (0, 0))),
            prompt_text=prompt_text,
            adapter=adapter and adapter.lora_name,
        )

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
        self,
        xargs: Mapping[str, Any],
        documents: Sequence[Mapping[str, str]],
        prompt: Sequence[int],
        explained: bool,
    ) -> Admitted:
        """What needs a passage and has none is refused, or left out if it is only a default."""
        options = self.server.for_request(xargs)
        found = self._find_passages(options, "passage_tag" in xargs, documents, prompt, explained)
        wanting = self._wanting(options, explained)
        fallbacks = {each.name: "off" for each in wanting if each.needs_passage}
        lacks_passage = bool(fallbacks) and not found.marked
        fallbacks |= {"decoding": PLAIN} if options.declaration.passage else {}
        if fallbacks and not found.marked:
            for key in sorted(fallbacks.keys() & xargs.keys()):
                tag = options.passage_tag
                cause = f"the prompt has no <{tag}>" if tag else f"set one of {', '.join(MARKS)}"
                if documents:
                    cause = f"the chat template prints none of the documents, and {cause}"
                raise UserError(
                    f"{key}={xargs[key]} needs a passage, and nothing is marked: {cause}."
                )
            options = self.server.for_request({**xargs, **fallbacks})
            wanting = self._wanting(options, explained)
        overrides = dict.fromkeys(MARKS) | dict(options.declaration.traced if explained else {})
        return Admitted(
            options=options.model_copy(update=overrides),
            observers=[observer.name for observer in wanting],
            explained=explained,
            marked=found.marked,
            passages=found.passages if any(o.reads_passages for o in wanting) else [],
            lacks_passage=lacks_passage,
        )

    def _find_passages(
        self,
        options: Options,
        own_tag: bool,
        documents: Sequence[Mapping[str, str]],
        prompt: Sequence[int],
        explained: bool,
    ) -> passages.Found:
        wanting, found = self._wanting(options, explained), passages.Found([], [])
        needed = options.declaration.passage or any(each.needs_passage for each in wanting)
        if not (needed or any(each.reads_passages for each in wanting)):
            return found
        text, tag, spans = (getattr(options, key) for key in MARKS)
        try:
            found = passages.find(prompt, self.tokenizer, text, tag, spans, must_close=own_tag)
            if documents and not found.marked:
                found = passages.find_documents(prompt, self.tokenizer, documents)
        except UserError:
            if needed or not explained:  # a trace only shows them, and does without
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
