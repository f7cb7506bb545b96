"""POST /v1/decoding/ground: judges the sentences of a message that is already written."""

import asyncio
import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from eaacd_vllm.api.replies.content import Spelled
from eaacd_vllm.api.requests.admission import Admission, as_bad_request
from eaacd_vllm.api.requests.engine_hooks import ADMITTED
from eaacd_vllm.api.requests.spelling import TokenBytes
from eaacd_vllm.errors import UserError
from eaacd_vllm.messages import Span
from eaacd_vllm.observers.base import Ending
from eaacd_vllm.upstream import serving
from eaacd_vllm.upstream.serving import BadRequest

_SPACE = re.compile(r"\s")


async def ground(body: dict[str, Any], request: Request, admission: Admission) -> Response:
    wants_states = body.pop("hidden_means", False)
    if not isinstance(wants_states, bool):
        raise BadRequest("hidden_means must be true or false.", parameter="hidden_means")
    chat, text = _parse(body)
    xargs = dict(chat.vllm_xargs or {})
    if not wants_states and xargs.setdefault("grounding", "report") == "off":
        raise BadRequest("grounding must not be off on this route.", parameter="vllm_xargs")
    if not text.strip():
        return JSONResponse({"sentences": []})
    if isinstance(rendered := await serving.render(chat, request), Response):
        return rendered

    with as_bad_request():  # in a thread, since the passages may be long
        span, pieces = await asyncio.to_thread(_spelled, text, rendered.tokens, admission.tokenizer)
        admitted, asked = await asyncio.to_thread(
            admission.admit_read_back,
            "states" if wants_states else "grounding",
            *(xargs, chat.documents or (), rendered.tokens, span, rendered.adapter),
        )
    rendered.prompt[ADMITTED] = admitted
    numbers = await serving.read_back(rendered, span, request)

    def judge() -> dict[str, Any]:
        reader = admission.observers[admitted.observers[0]].reader(asked)
        # As in generation, a token's numbers come with the one after it.
        reader.add([*rendered.tokens[slice(*span)], 0], np.insert(numbers, 0, 0, axis=0))
        for tokens, piece in pieces:
            reader.add_text(tokens, piece)
        reader.finish(Ending(lambda: False))
        return reader.fields()

    return JSONResponse(await asyncio.to_thread(judge))


def _parse(body: dict[str, Any]) -> tuple[Any, str]:
    """The request that renders the chat up to the end of its last message, and that one's text."""
    messages = body.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not (isinstance(last, dict) and last.get("role") == "assistant"):
        raise BadRequest("The last of messages must be the assistant's.", parameter="messages")
    if body.get("truncate_prompt_tokens") is not None:
        raise BadRequest("truncate_prompt_tokens would cut the passages or the reply; remove it.")
    content = last.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BadRequest("The last message must hold only text.", parameter="messages")
    text = "\n".join(part["text"] for part in parts)
    reasoning = {key: last[key] for key in ("reasoning", "reasoning_content") if last.get(key)}
    reply = {"role": "assistant", "content": text.rstrip()} | reasoning
    ours = {
        "messages": [*body["messages"][:-1], reply],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 1,
        "max_completion_tokens": 1,
    }
    return serving.parse_completion(body | ours, chat=True), text


def _spelled(text: str, prompt: Sequence[int], tokenizer: Any) -> tuple[Span, list[Spelled]]:
    """The prompt's tokens that spell the message, and which of them spell each part of `text`."""
    spelling, core = TokenBytes(tokenizer), text.strip()
    pieces, wanted = spelling.pieces(prompt), spelling.normalised(core)
    if not wanted or (start := b"".join(pieces).rfind(wanted)) < 0:
        raise UserError("The chat template does not print the last message as it was given.")
    edges = [0, *accumulate(map(len, pieces))]
    first = int(np.searchsorted(edges, start, side="right")) - 1
    last = int(np.searchsorted(edges, start + len(wanted)))
    ends = [min(edge - start, len(wanted)) for edge in edges[first + 1 : last + 1]]
    groups = list(_whole_characters(wanted, ends))
    offsets = _as_given([end for _, end in groups], wanted.decode(errors="replace"), core)
    offsets = [0, *(offset + len(text) - len(text.lstrip()) for offset in offsets)]
    spelled = zip(groups, offsets, offsets[1:], strict=False)
    return (first, last), [(tokens, text[start:end]) for (tokens, _), start, end in spelled]


def _whole_characters(spelled: bytes, ends: Sequence[int]) -> Iterator[tuple[range, int]]:
    """Groups tokens that share a character, and gives the characters up to each group's end."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    first = characters = 0
    for place, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        characters += len(decoder.decode(spelled[start:end]))
        if not decoder.getstate()[0]:
            yield range(first, place + 1), characters
            first = place + 1


def _as_given(offsets: list[int], normalised: str, given: str) -> list[int]:
    """A tokenizer that composes accents changes the length of words, but keeps the spaces."""
    if normalised == given:
        return offsets
    spaces = [[space.start() for space in _SPACE.finditer(text)] for text in (normalised, given)]
    ours, theirs = spaces if len(spaces[0]) == len(spaces[1]) else ([], [])
    moved = np.interp(offsets, [0, *ours, len(normalised)], [0, *theirs, len(given)])
    return moved.round().astype(int).tolist()
