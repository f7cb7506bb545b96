"""Decides whether a request can be served, and with which options."""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from vllm.exceptions import VLLMValidationError

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods import offered_methods
from eaacd_vllm.methods.base import Shape
from eaacd_vllm.options import METHOD_NAMES, Options, ServerOptions
from eaacd_vllm.risk import RiskModel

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
    def __init__(self, server: ServerOptions, shape: Shape, model: str) -> None:
        """Raises `UserError` if the server's options do not suit this model."""
        self.server, self.model = server, model
        self.methods = offered_methods(shape, server)
        self.methods[server.defaults.decoding].check(server.defaults)
        path = server.startup.risk_model
        self.risk_model = None if path is None else RiskModel.load(path)
        if self.risk_model is not None and self.risk_model.model != model:
            raise UserError(
                f"risk_model was fitted on {self.risk_model.model}, not {model}; "
                "fit another with `eaacd tune --risk`."
            )
        self.open_traces: set[str] = set()
        self.requests: Counter[str] = Counter()  # by method, until /metrics takes them
        self._reencoded: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # tokens, by sender
        self._salt = secrets.token_hex(8)

    def admit(
        self, xargs: Xargs, prompt_len: int, new_tokens: int, n: int, scored: bool, sender: Any
    ) -> Options:
        """`scored` says whether the request asks for prompt log-probabilities.

        The prompts of one `sender` share `max_reencode_tokens`; None stands alone.
        """
        if self.trace_id(xargs) is None:
            options = self.server.for_request(xargs)
        else:
            asked = {key: value for key, value in (xargs or {}).items() if key != TRACE_KEY}
            options = self.server.for_request(asked)
            options = options.model_copy(update=options.declaration.traced)
        self.methods[options.decoding].check(options)
        if options.declaration.shadow_of(options) == "reencode":
            first = min(max(1, options.score_from), prompt_len) if scored else prompt_len
            self._check_reencode(options, first, prompt_len + new_tokens - 1, n, sender)
        return options

    def check_beam_search(self, xargs: Xargs) -> None:
        options = self.server.for_request(xargs)
        if options.decoding != PLAIN or options.cutoff:
            raise UserError(
                f"use_beam_search needs decoding=plain and no plausibility, not {options.decoding}."
            )

    def trace_id(self, xargs: Xargs) -> str | None:
        """Only the explain route knows an open id; from anyone else the key is a misspelling."""
        trace_id = (xargs or {}).get(TRACE_KEY)
        return trace_id if isinstance(trace_id, str) and trace_id in self.open_traces else None

    def cache_salt(self, options: Options, salt: str | None) -> str | None:
        weak_model = options.declaration.cache_salt(options)
        return salt if weak_model is None else f"{self._salt}:{weak_model}:{salt or ''}"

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
