"""POST /v1/decoding/explain: vLLM's own completion, joined with what the worker recorded."""

import asyncio
import json
import secrets
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from eaacd_vllm.api.admission import TRACE_KEY, Admission


async def explain(body: dict[str, Any], request: Request, admission: Admission) -> Response:
    chat = "messages" in body
    completion = _parse(body, chat)
    engine = request.app.state.engine_client
    trace_id = secrets.token_hex(16)
    completion.vllm_xargs = {**(completion.vllm_xargs or {}), TRACE_KEY: trace_id}
    completion.return_token_ids = True

    admission.open_traces.add(trace_id)
    try:
        await engine.collective_rpc("open_trace", args=(trace_id,))
        create = create_chat_completion if chat else create_completion
        response = await create(completion, request)
    finally:
        admission.open_traces.remove(trace_id)
        closed = await asyncio.shield(engine.collective_rpc("close_trace", args=(trace_id,)))
    if response is None or response.status_code != 200:  # None when the client has gone
        return response

    reply = json.loads(response.body)
    # A completion's prompts are numbered at the end of their request ids.
    sequences = sorted(
        closed[0], key=lambda s: (0 if chat else int(s["prompt"].rpartition("-")[2]), s["sample"])
    )
    tokenizer = engine.renderer.tokenizer
    for choice in reply["choices"]:
        prompt = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
        generated = 0 if not chat and completion.max_tokens == 0 else len(choice["token_ids"])
        # The engine can run a step or more past a stop.
        choice["trace"] = trace = sequences[choice["index"]]["entries"][:generated]
        choice["prompt_tokens"] = _texts(tokenizer, prompt)
        for entry in trace:
            ids = [entry["token_id"], entry["plain_token_id"]]
            entry["token"], entry["plain_token"] = _texts(tokenizer, ids)
        if (risk_model := admission.risk_model) is not None:
            choice["risk"] = risk_model.predict(trace)
            choice["abstain"] = risk_model.abstains(choice["risk"])
    return JSONResponse(reply)


def _parse(body: dict[str, Any], chat: bool) -> Any:
    try:
        completion = (ChatCompletionRequest if chat else CompletionRequest).model_validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_url=False)) from None
    for key in ("stream", "use_beam_search"):
        if getattr(completion, key):
            raise VLLMValidationError(f"{key} must be false on the explain route.", parameter=key)
    if chat and not completion.include_reasoning:  # vLLM would withhold the token ids
        raise VLLMValidationError("include_reasoning must be true: a trace shows every token.")
    return completion


def _texts(tokenizer: Any, ids: list[int]) -> list[str]:
    if tokenizer is None:  # --skip-tokenizer-init
        return [f"token_id:{token}" for token in ids]
    return convert_ids_list_to_tokens(tokenizer, ids)
