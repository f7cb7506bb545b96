"""Decides whether a request can be served, and with which options."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError

from eaacd_vllm.api import passages
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Admitted, risk_model
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.models import checkpoint_name, model_shape, needs
from eaacd_vllm.models.identity import fingerprint
from eaacd_vllm.options import MARKS, METHOD_NAMES, Options, ServerOptions

TRACE_KEY = "eaacd_trace"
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


class Admission:
    def __init__(self, server: ServerOptions, config: VllmConfig, tokenizer: Any = None) -> None:
        """Raises `UserError` if the server's options do not suit this model."""
        self.server, self.model_config, self.tokenizer = server, config.model_config, tokenizer
        self.model = checkpoint_name(config.model_config)
        self.shape = model_shape(config.model_config)
        needs.check_offers(server, self.shape, self.model)
        self.methods = offered_methods(self.shape, server)
        self.risk_model = risk_model(config.additional_config)
        self._check_risk_model()
        self._check(server.for_request(None))
        self.open_traces: set[str] = set()
        self._reencoded: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # tokens, by sender
        self._salt = secrets.token_hex(8)

    def admit(
        self,
        xargs: Xargs,
        prompt: Sequence[int],
        new_tokens: int,
        n: int,
        scored: bool,
        sender: Any,
    ) -> Admitted:
        """`scored` says whether the request asks for prompt log-probabilities.

        The prompts of one `sender` share `max_reencode_tokens`; None stands alone.
        """
        if traced := self.trace_id(xargs) is not None:
            xargs = {key: value for key, value in (xargs or {}).items() if key != TRACE_KEY}
        options, passage = self.resolve(xargs, prompt)
        if traced:  # a trace shows the whole answer, and has its own risk
            options = options.model_copy(update={**options.declaration.traced, "risk": "off"})
        self._check(options)
        if options.declaration.shadow_of(options) == "reencode":
            first = min(max(1, options.score_from), len(prompt)) if scored else len(prompt)
            self._check_reencode(options, first, len(prompt) + new_tokens - 1, n, sender)
        return Admitted(options=options.model_copy(update=dict.fromkeys(MARKS)), passage=passage)

    def resolve(self, xargs: Xargs, prompt: Sequence[int]) -> tuple[Options, list[tuple[int, int]]]:
        """The options that this prompt is decoded with, and its passage if they need one."""
        options = self.server.for_request(xargs)
        if not options.declaration.passage:
            return options, []
        text, tag, spans = (getattr(options, key) for key in MARKS)
        if passage := passages.mark(prompt, self.tokenizer, passage=text, tag=tag, spans=spans):
            return options, passage
        if "decoding" in (xargs or {}):
            cause = f"the prompt has no <{tag}>" if tag else f"set one of {', '.join(MARKS)}"
            raise UserError(
                f"decoding={options.decoding} needs a passage, and nothing is marked: {cause}."
            )
        return self.server.for_request({**(xargs or {}), "decoding": PLAIN}), []

    def check_beam_search(self, xargs: Xargs) -> None:
        options = self.server.for_request(xargs)
        if options.decoding != PLAIN or options.cutoff:
            raise UserError(
                f"use_beam_search needs decoding=plain and no plausibility, not {options.decoding}."
            )
        if options.risk != "off":
            raise UserError(f"use_beam_search needs risk=off, not {options.risk}.")

    def trace_id(self, xargs: Xargs) -> str | None:
        """Only the explain route knows an open id; from anyone else the key is a misspelling."""
        trace_id = (xargs or {}).get(TRACE_KEY)
        return trace_id if isinstance(trace_id, str) and trace_id in self.open_traces else None

    def cache_salt(self, options: Options, salt: str | None) -> str | None:
        weak_model = options.declaration.cache_salt(options)
        return salt if weak_model is None else f"{self._salt}:{weak_model}:{salt or ''}"

    def _check(self, options: Options) -> None:
        self.methods[options.decoding].check(options)
        needs.check_shadow(options, self.shape)
        if options.risk != "off" and (
            cause := self.risk_model and self.risk_model.mismatch(options)
        ):
            raise UserError(f"{cause} Set risk=off, or fit another with `eaacd tune --risk`.")

    def _check_risk_model(self) -> None:
        layers, size = (
            self.model_config.get_total_num_hidden_layers(),
            self.model_config.get_hidden_size(),
        )
        if beyond := [layer for layer in self.server.startup.risk_layers if layer >= layers]:
            raise UserError(f"risk_layers must be from 0 to {layers - 1} here, not {beyond[0]}.")
        if self.risk_model is None:
            return
        if self.risk_model.fingerprint or self.risk_model.model != self.model:
            self.risk_model.check_model(self.model, fingerprint(self.model_config))
        if (probe := self.risk_model.probe) and (
            probe.layer >= layers or len(probe.weights) != size
        ):
            raise UserError(
                f"The risk model's probe has {len(probe.weights)} weights at layer {probe.layer}, "
                f"but {self.model} has {layers} layers of size {size}."
            )

    def _check_reencode(
        self, options: Options, shortest: int, longest: int, n: int, sender: Any
    ) -> None:
        """One sequence of each length from `shortest` to `longest` may be run again, `n` times."""
        limits, key = self.server.startup, options.declaration.shadow
        if longest > limits.max_reencode_len:
            raise UserError(
                f"{key}=reencode would run a sequence of {longest:,} tokens again, over "
                f"max_reencode_len ({limits.max_reencode_len:,}); use {key}=query, or lower "
                "max_tokens."
            )
        tokens = n * (shortest + longest) * (longest - shortest + 1) // 2
        if sender is not None:
            tokens = self._reencoded[sender] = self._reencoded.get(sender, 0) + tokens
        if tokens > limits.max_reencode_tokens:
            raise UserError(
                f"{key}=reencode could run {tokens:,} tokens again, over "
                f"max_reencode_tokens ({limits.max_reencode_tokens:,}); use {key}=query, "
                "lower max_tokens, send fewer prompts, or set score_from."
            )
