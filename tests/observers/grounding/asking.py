"""One question with passages, and each route's answer to it in one shape."""

from typing import NamedTuple

import pytest

from tests.support.risk import events

RETURNS = "Shoes are sold in pairs. You can return shoes within 30 days."
SHIPPING = "We ship parcels on Monday."
QUESTION = (
    f'<doc id="returns" title="Returns" url="https://shop.example/r">{RETURNS}</doc>'
    f"<doc>{SHIPPING}</doc> Help?"
)
MESSAGES = [{"role": "user", "content": QUESTION}]
SOUND, INVENTED, SHIPS = "Return shoes within 30 days.", "It costs 77 quid.", "We ship on Monday."
ANSWER = f"{SOUND} {INVENTED} {SHIPS}"
NOTICE = "Part of this answer was left out, since the sources do not support it."
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {"text": "It is 97. Or 98."}}\n</tool_call>'
THINKING = {"chat_template_kwargs": {"thinking": True}}

CHAT, COMPLETIONS, GROUND = "/v1/chat/completions", "/v1/completions", "/v1/decoding/ground"
BODIES = {
    COMPLETIONS: {"prompt": f"user>{QUESTION}|assistant>", "max_tokens": 300},
    CHAT: {"messages": MESSAGES},
    "/v1/responses": {"input": QUESTION, "store": False},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 300},
}
every_route = pytest.mark.parametrize("route", BODIES)
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Reply(NamedTuple):
    text: str
    sentences: list
    parts: list  # the reply, or its events

    @property
    def spelled(self):
        return [self.text[each["start"] : each["end"]] for each in self.sentences]

    @property
    def scores(self):
        return [each["unsupported"] for each in self.sentences]

    @property
    def choices(self):
        return [choice for part in self.parts for choice in part["choices"]]


def _said(part):
    """The text and the sentences of a reply or an event."""
    if "choices" in part:
        (choice,) = part["choices"] or [{}]  # the last event may have only `usage`
        holder = choice.get("message") or choice.get("delta") or choice
        return holder.get("content") or holder.get("text") or "", holder.get("sentences", [])
    if "output" in part:
        text = "".join(c["text"] for item in part["output"] for c in item["content"])
    elif isinstance(delta := part.get("delta", ""), dict):
        text = delta.get("text", "")
    else:
        text = delta + "".join(block["text"] for block in part.get("content") or ())
    return text, part.get("sentences", [])


def ask(server, xargs, stream=False, route=CHAT, **body):
    body = BODIES[route] | {"vllm_xargs": xargs, "temperature": 0} | body
    if stream:
        parts = events(server, route, **body)
    else:
        response = server.post(route, **body)
        assert response.is_success, response.text
        parts = [response.json()]
    texts, sentences = zip(*map(_said, parts), strict=True)
    return Reply("".join(texts), sum(sentences, []), parts)


def read_back(server, answer, messages=MESSAGES, **body):
    messages = [*messages, {"role": "assistant", "content": answer}]
    response = server.post(GROUND, messages=messages, **body)
    assert response.is_success, response.text
    return Reply(answer, response.json()["sentences"], [])


def assert_same(reply, other):
    def rest(sentences):
        return [each | {"unsupported": None} for each in sentences]

    assert rest(reply.sentences) == rest(other.sentences)
    assert reply.scores == pytest.approx(other.scores, rel=1e-3)
