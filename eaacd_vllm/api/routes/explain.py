"""POST /v1/decoding/explain: vLLM's own completion, with a trace in each choice."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from eaacd_vllm.api.requests.state import Explained
from eaacd_vllm.upstream import serving
from eaacd_vllm.upstream.serving import BadRequest


class _Chat(serving.ChatBody, Explained):
    pass


class _Completion(serving.CompletionBody, Explained):
    pass


async def explain(body: dict[str, Any], request: Request) -> Response | None:
    chat = "messages" in body
    completion = _parse(body, chat)
    if chat or not completion.echo:  # with this flag, vLLM would not echo the prompt
        completion.return_token_ids = True

    response = await serving.complete(completion, request)
    if response is None or response.status_code != 200:
        return response

    reply, engine = json.loads(bytes(response.body)), serving.Engine(request.app.state)
    for choice in reply["choices"]:
        if not chat:
            if completion.max_tokens == 0:  # the engine generated a token all the same
                _drop_the_answer(choice)
            choice["prompt_token_ids"] = choice["prompt_tokens"]
            choice["token_ids"] = [entry["token_id"] for entry in choice["trace"]]
        choice["prompt_tokens"] = engine.token_texts(choice["prompt_tokens"])
        for entry in choice["trace"]:
            ids = [entry["token_id"], entry["plain_token_id"]]
            entry["token"], entry["plain_token"] = engine.token_texts(ids)
    return JSONResponse(reply)


def _drop_the_answer(choice: dict[str, Any]) -> None:
    empty = {"trace": [], "hidden_means": {}, "risk": 1.0, "abstain": True, "sentences": []}
    choice |= {name: value for name, value in empty.items() if name in choice}


def _parse(body: dict[str, Any], chat: bool) -> Any:
    completion = serving.parse_body(_Chat if chat else _Completion, body)
    for key in ("stream", "use_beam_search"):
        if getattr(completion, key):
            raise BadRequest(f"{key} must be false on the explain route.", parameter=key)
    if chat and not completion.include_reasoning:  # vLLM would withhold the token ids
        raise BadRequest("include_reasoning must be true: a trace shows every token.")
    for key in ("risk", "grounding"):
        if (completion.vllm_xargs or {}).get(key) in ("decline", "withhold"):
            raise BadRequest(f"{key} must be off or report here: a trace shows every token.")
    return completion
