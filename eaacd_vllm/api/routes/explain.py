"""POST /v1/decoding/explain: vLLM's own completion, with a trace in each choice."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError as BadRequest
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens

from eaacd_vllm.api.requests.state import Explained
from eaacd_vllm.upstream.serving import parse_body


class _Chat(ChatCompletionRequest, Explained):
    pass


class _Completion(CompletionRequest, Explained):
    pass


async def explain(body: dict[str, Any], request: Request) -> Response | None:
    """A completion or chat completion, with a per-token trace in each choice."""
    chat = "messages" in body
    completion = _parse(body, chat)
    if chat or not completion.echo:  # with this flag, vLLM would not echo the prompt
        completion.return_token_ids = True

    response = await (create_chat_completion if chat else create_completion)(completion, request)
    if not isinstance(response, JSONResponse) or response.status_code != 200:
        return response  # an error, or the client has gone

    def texts(ids: list[int]) -> list[str]:
        if (tokenizer := request.app.state.engine_client.renderer.tokenizer) is None:
            return [f"token_id:{token}" for token in ids]  # under --skip-tokenizer-init
        return convert_ids_list_to_tokens(tokenizer, ids)

    reply = json.loads(bytes(response.body))
    for choice in reply["choices"]:
        if not chat:
            if completion.max_tokens == 0:  # the engine generated a token all the same
                _drop_the_answer(choice)
            choice["prompt_token_ids"] = choice["prompt_tokens"]
            choice["token_ids"] = [entry["token_id"] for entry in choice["trace"]]
        choice["prompt_tokens"] = texts(choice["prompt_tokens"])
        for entry in choice["trace"]:
            ids = [entry["token_id"], entry["plain_token_id"]]
            entry["token"], entry["plain_token"] = texts(ids)
    return JSONResponse(reply)


def _drop_the_answer(choice: dict[str, Any]) -> None:
    empty = {"trace": [], "hidden_means": {}, "risk": 1.0, "abstain": True, "sentences": []}
    choice |= {name: value for name, value in empty.items() if name in choice}


def _parse(body: dict[str, Any], chat: bool) -> Any:
    completion = parse_body(_Chat if chat else _Completion, body)
    for key in ("stream", "use_beam_search"):
        if getattr(completion, key):
            raise BadRequest(f"{key} must be false on the explain route.", parameter=key)
    if chat and not completion.include_reasoning:  # vLLM would withhold the token ids
        raise BadRequest("include_reasoning must be true: a trace shows every token.")
    for key in ("risk", "grounding"):
        if (completion.vllm_xargs or {}).get(key) in ("decline", "withhold"):
            raise BadRequest(f"{key} must be off or report here: a trace shows every token.")
    return completion
