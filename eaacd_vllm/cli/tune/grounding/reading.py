"""Has the server write and read back answers. Every reply goes through the journal."""

from collections.abc import Mapping
from typing import NamedTuple

from numpy.typing import NDArray

from eaacd_vllm.cli.common.client import Client, Json
from eaacd_vllm.cli.common.journal import Journal, key_of, pack_state, unpack_state
from eaacd_vllm.observers.grounding.words import TextFeature

# Our own, since a template's default may hold the date. The passages come before the question, so
# that the prefix cache keeps them.
SYSTEM = "You are a helpful assistant. Answer from the documents that you are given."
_OWN_ANSWER_TOKENS = 80


class ReadSentence(NamedTuple):
    text: str
    start: int
    end: int
    states: Mapping[int, NDArray]  # by layer
    features: Mapping[TextFeature, float]


def chat(passages: str, question: str) -> list[Json]:
    asked = f"<doc>\n{passages}\n</doc>\n\n{question}"
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": asked}]


class Reading:
    def __init__(self, client: Client, journal: Journal) -> None:
        self._client, self._journal = client, journal

    def answer(self, messages: list[Json], max_tokens: int = _OWN_ANSWER_TOKENS) -> str:
        """The model's own greedy answer."""
        key = key_of("answer", self._client.info.model, messages, max_tokens)
        if not self._journal[key]:
            reply = self._client.chat(messages=messages, temperature=0, max_tokens=max_tokens)
            self._journal.add(key, reply=reply["choices"][0]["message"]["content"] or "")
        return self._journal[key][0]["reply"]

    def sentences(self, messages: list[Json], answer: str) -> list[ReadSentence]:
        info, messages = self._client.info, [*messages, {"role": "assistant", "content": answer}]
        key = key_of("states", info.model, messages, info.risk_layers)
        if not self._journal[key]:
            found = self._client.ground(messages=messages, hidden_means=True)
            for sentence in found:
                means = sentence["hidden_means"]
                means |= {layer: pack_state(state) for layer, state in means.items()}
            self._journal.add(key, sentences=found)
        return [
            ReadSentence(
                answer[each["start"] : each["end"]],
                *(each["start"], each["end"]),
                {int(layer): unpack_state(x) for layer, x in each["hidden_means"].items()},
                each["text_features"],
            )
            for each in self._journal[key][0]["sentences"]
        ]
