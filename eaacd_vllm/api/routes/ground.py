"""POST /v1/decoding/ground: judges the sentences of a message that is already written."""

import asyncio
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from eaacd_vllm.api.replies.collecting import failing_one_request
from eaacd_vllm.api.requests.admission import Admission, as_http_error
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.api.routes.written import Spelled, spelled
from eaacd_vllm.observers.base import Ending, Reader
from eaacd_vllm.upstream import serving
from eaacd_vllm.upstream.serving import BadRequest

MAX_CHARACTERS = 200_000  # of the message


async def ground(body: dict[str, Any], http: Request, admission: Admission) -> Response:
    chat, text = _parse(body)
    xargs = dict(chat.vllm_xargs or {})
    if xargs.setdefault("grounding", "report") == "off":
        raise BadRequest("grounding must not be off on this route.", parameter="vllm_xargs")
    with as_http_error():
        options = admission.server.for_request(xargs)
    if error := await serving.unknown_model(chat, http):
        return error
    if not text.strip():
        return JSONResponse({"sentences": []})

    observer = admission.observers["grounding"]
    request = ApiRequest(chat)
    rendered: Any = None
    prompt: list[int] = []
    pieces: list[Spelled] = [(range(0), text)]
    with as_http_error():  # in threads, since the texts may be long
        # Only a probe needs the served model to read the chat, which must then fit its context.
        if observer.has_numbers(options) or options.passage_tokens:
            if isinstance(rendered := await serving.render(chat, http), Response):
                return rendered
            request = ApiRequest.on(rendered.prompt)
            span, pieces = await asyncio.to_thread(
                spelled, text, rendered.tokens, admission.tokenizer
            )
            request.read_back, prompt = span, rendered.tokens[: span[0]]
        request.messages, adapter = chat.messages[:-1], rendered and rendered.adapter
        await asyncio.to_thread(admission.admit_written, request, observer, xargs, prompt, adapter)

    assert request.asked is not None
    reader = observer.reader(request.asked)
    try:
        if rendered and observer.has_numbers(options):
            await serving.run_prompt(rendered, http)
            ((_, numbers),) = request.steps[0]
            # As in generation, a token's numbers come with the one after it.
            rows = np.insert(numbers[observer.name], 0, 0, axis=0)
            reader.add([*rendered.tokens[len(prompt) :], 0][: len(rows)], rows)
        with failing_one_request():
            await asyncio.to_thread(_show, reader, pieces)
            while future := reader.advance():
                await asyncio.wait([asyncio.wrap_future(future)])
            reader.finish(Ending(lambda: False))
    finally:
        observer.forget(request.asked)
    return JSONResponse(reader.fields())


def _show(reader: Reader, pieces: list[Spelled]) -> None:
    for tokens, piece in pieces:
        reader.add_text(tokens, piece)
    reader.end_text()


def _parse(body: dict[str, Any]) -> tuple[Any, str]:
    """The request that renders the chat up to the end of its last message, and that one's text."""
    messages = body.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not (isinstance(last, dict) and last.get("role") == "assistant"):
        raise BadRequest("The last of messages must be the assistant's.", parameter="messages")
    if body.get("truncate_prompt_tokens") is not None:
        raise BadRequest("truncate_prompt_tokens would cut the sources or the reply; remove it.")
    content = last.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BadRequest("The last message must hold only text.", parameter="messages")
    text = "\n".join(part["text"] for part in parts)
    if len(text) > MAX_CHARACTERS:
        raise BadRequest(
            f"The last message may have up to {MAX_CHARACTERS:,} characters, not {len(text):,}."
        )
    reasoning = {key: last[key] for key in ("reasoning", "reasoning_content") if last.get(key)}
    reply = {"role": "assistant", "content": text.rstrip()} | reasoning
    ours = {
        "messages": [*body["messages"][:-1], reply],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 1,
        "max_completion_tokens": 1,
    }
    return serving.parse_body(serving.ChatBody, body | ours), text
