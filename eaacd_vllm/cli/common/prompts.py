"""Log-probabilities of continuations, asking the server for no token twice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from os.path import commonprefix

from eaacd_vllm.cli.common.client import Client, Json
from eaacd_vllm.errors import UserError

Tokens = list[int]

CUT_OFF = -9999.0  # how vLLM writes a log-probability of minus infinity


class TooLong(UserError):
    """The prompt does not fit the server, and no cut was asked for."""


def shared_length(sequences: Sequence[Tokens]) -> int:
    return len(commonprefix(sequences))  # it compares any sequences, not only paths


def split_choices(prompt: Tokens, wholes: list[Tokens]) -> tuple[Tokens, list[Tokens]]:
    """One context for all the choices, and each choice's own tokens. Tokens merge across the join,
    so each of `wholes` is the prompt and a choice, encoded together."""
    length = max(1, shared_length([prompt, *(whole[:-1] for whole in wholes)]))
    return wholes[0][:length], [whole[length:] for whole in wholes]


@dataclass
class Prompts:
    """Turns text into token ids with the server's tokenizer. Only `max_context` cuts a prompt."""

    client: Client
    chat: bool = False
    max_context: int | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        self._tokenize_chat = partial(self.client.tokenize_chat, system=self.system)
        self._tokenize = lru_cache(maxsize=8192)(self.client.tokenize)  # once, not once a method
        self._cut: dict[int, int] = {}  # by a prompt's hash: the tokens lost from its start

    def encode(self, prompt: str, new_tokens: int) -> Tokens:
        return self._fit(prompt, self._whole(prompt), new_tokens)

    def encode_choices(self, prompt: str, choices: Sequence[str]) -> tuple[Tokens, list[Tokens]]:
        if self.chat:
            context = self._tokenize_chat(prompt)
            endings = [self._tokenize(choice.removeprefix(" "), False) for choice in choices]
        else:
            wholes = [self._tokenize(prompt + choice) for choice in choices]
            context, endings = split_choices(self._tokenize(prompt.rstrip()), wholes)
        return self._fit(prompt, context, max(map(len, endings)) + 1), endings

    def marking(self, prompt: str, passage: str, context: Tokens) -> Json:
        """The option that marks what `context` keeps of `passage`; empty if it keeps none."""
        if not passage:
            return {}
        if hash(prompt) not in self._cut:
            return {"passage": passage}
        # Its text may be cut too. Its tokens are those that the prompt would lack without it.
        before, _, after = prompt.rpartition(passage)
        whole, without = self._whole(prompt), self._whole(before + after)
        start = shared_length([whole, without])
        end = len(whole) - shared_length([whole[start:][::-1], without[start:][::-1]])
        lost = self._cut[hash(prompt)]
        span = [max(1, start - lost), min(end - lost, len(context))]
        return {"passage_tokens": span} if span[0] < span[1] else {}

    def _whole(self, prompt: str) -> Tokens:
        return self._tokenize_chat(prompt) if self.chat else self._tokenize(prompt)

    def _fit(self, prompt: str, tokens: Tokens, new_tokens: int) -> Tokens:
        limit = self.client.info.max_model_len
        room = min(limit - new_tokens, self.max_context or limit)
        if len(tokens) <= room:
            return tokens
        start = tokens[: shared_length([tokens, self._tokenize("")])]  # BOS, if the model has one
        if room <= len(start) or not self.max_context:
            raise TooLong(
                f"A prompt of {len(tokens)} tokens and an answer of {new_tokens} exceed the "
                f"server's --max-model-len of {limit}."
            )
        self._cut[hash(prompt)] = len(tokens) - room
        return start + tokens[len(start) - room :]


def token_logprobs(client: Client, xargs: Json, tokens: Tokens, start: int) -> list[float]:
    """Of `tokens[start:]`. The rest is neither contrasted nor, once cached, computed."""
    reply = client.complete(
        prompt=tokens, max_tokens=0, echo=True, logprobs=0, vllm_xargs=xargs | {"score_from": start}
    )
    logprobs = reply["choices"][0]["logprobs"]["token_logprobs"][start : len(tokens)]
    if len(logprobs) != len(tokens) - start or None in logprobs:
        raise UserError(f"The server at {client.url} did not score every token of a prompt.")
    return logprobs
