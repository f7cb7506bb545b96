"""POST /v1/decoding/explain: vLLM's own completion, joined with what the worker recorded."""

import asyncio
import json
import secrets
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from eaacd_vllm.api import serving
from eaacd_vllm.api.admission import TRACE_KEY, Admission
from eaacd_vllm.api.serving import BadRequest
from eaacd_vllm.risk import Trace


async def explain(body: dict[str, Any], request: Request, admission: Admission) -> Response | None:
    chat = "messages" in body
    completion = _parse(body, chat)
    engine = serving.Engine(request.app.state)
    trace_id = secrets.token_hex(16)
    xargs = completion.vllm_xargs or {}
    completion.vllm_xargs = {**xargs, TRACE_KEY: trace_id}
    completion.return_token_ids = True

    admission.open_traces.add(trace_id)
    try:
        await engine.call("open_trace", trace_id)
        response = await serving.complete(completion, request)
    finally:
        admission.open_traces.remove(trace_id)
        sequences = await asyncio.shield(engine.call("close_trace", trace_id))
    if response is None or response.status_code != 200:
        return response

    reply = json.loads(bytes(response.body))
    sequences.sort(key=lambda s: (0 if chat else serving.prompt_number(s["prompt"]), s["sample"]))
    for choice in reply["choices"]:
        prompt = choice.get("prompt_token_ids") or reply.get("prompt_token_ids")
        generated = 0 if not chat and completion.max_tokens == 0 else len(choice["token_ids"])
        # The engine can run a step or more past a stop.
        choice["trace"] = trace = sequences[choice["index"]]["entries"][:generated]
        choice["prompt_tokens"] = engine.token_texts(prompt)
        for entry in trace:
            ids = [entry["token_id"], entry["plain_token_id"]]
            entry["token"], entry["plain_token"] = engine.token_texts(ids)
        options, passage = admission.resolve(xargs, prompt)
        if passage:
            choice["passage_tokens"] = [edge for span in passage for edge in span]
        if layers := admission.server.startup.risk_layers:
            choice["hidden_means"] = _hidden_means(trace, layers)
        if (risk_model := admission.risk_model) is not None:
            choice["risk"] = risk_model.predict(trace)
            choice["abstain"] = risk_model.abstains(choice["risk"], options.risk_threshold)
            if warning := risk_model.mismatch(options):
                choice["risk_warning"] = f"{warning} Its risk may not hold for this answer."
    return JSONResponse(reply)


def _hidden_means(trace: Trace, layers: list[int]) -> dict[int, list[float]]:
    """Takes the states out of the entries."""
    if not trace:
        return {}
    states = np.frombuffer(b"".join(entry.pop("hidden") for entry in trace), np.float32)
    means = np.nan_to_num(states.reshape(len(trace), len(layers), -1).mean(0))
    return dict(zip(layers, means.tolist(), strict=True))


def _parse(body: dict[str, Any], chat: bool) -> Any:
    completion = serving.parse_completion(body, chat)
    for key in ("stream", "use_beam_search"):
        if getattr(completion, key):
            raise BadRequest(f"{key} must be false on the explain route.", parameter=key)
    if chat and not completion.include_reasoning:  # vLLM would withhold the token ids
        raise BadRequest("include_reasoning must be true: a trace shows every token.")
    if (completion.vllm_xargs or {}).get("risk") == "decline":
        raise BadRequest("risk must be off or report here: a trace shows every token.")
    return completion
