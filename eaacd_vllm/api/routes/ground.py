"""POST /v1/decoding/ground: judges the sentences of a message that is already written."""

import asyncio
import uuid
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.utils.api_utils import with_cancellation
from vllm.exceptions import VLLMValidationError as BadRequest
from vllm.sampling_params import SamplingParams

from eaacd_vllm.api.replies.collecting import failing_one_request
from eaacd_vllm.api.requests.admission import admission_of, as_http_error
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.api.routes.written import Spelled, spelled
from eaacd_vllm.observers.base import read_written
from eaacd_vllm.upstream import serving

MAX_CHARACTERS = 200_000  # of the message


@with_cancellation
async def ground(body: dict[str, Any], raw_request: Request) -> Response:
    """The sentences of a chat's last message, each judged against the sources."""
    admission = admission_of(engine := raw_request.app.state.engine_client)
    assert admission is not None
    chat, text = _parse(body)
    xargs = dict(chat.vllm_xargs or {})
    if xargs.setdefault("grounding", "report") == "off":
        raise BadRequest("grounding must not be off on this route.", parameter="vllm_xargs")
    with as_http_error():
        options = admission.server.for_request(xargs)
    if error := await serving.unknown_model(chat, raw_request):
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
            if isinstance(rendered := await serving.render(chat, raw_request), Response):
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
            await _run_prompt(engine, rendered)
            ((_, numbers),) = request.steps[0]
            # As in generation, a token's numbers come with the one after it.
            rows = np.insert(numbers[observer.name], 0, 0, axis=0)
            reader.add([*rendered.tokens[len(prompt) :], 0][: len(rows)], rows)
        with failing_one_request():
            await read_written(reader, pieces)
    finally:
        observer.forget(request.asked)
    return JSONResponse(reader.fields())


async def _run_prompt(engine: Any, rendered: serving.Rendered) -> None:
    """The engine runs no prompt without sampling, so one token is generated and thrown away."""
    params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
    name = f"ground-{uuid.uuid4().hex}"
    async for _ in engine.generate(rendered.prompt, params, name, lora_request=rendered.adapter):
        pass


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
    return serving.parse_body(ChatCompletionRequest, body | ours), text
