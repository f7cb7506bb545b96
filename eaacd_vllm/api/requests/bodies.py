"""Refuses a request whose options vLLM would drop or change before admission sees them."""

import json
from types import NoneType
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.routing import APIRoute

from eaacd_vllm.api.requests.admission import as_http_error, require_stock
from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import our_keys, parse_options

_SCORING = "/generative_scoring"
# The routes that ignore `vllm_xargs`, and what to do instead.
_WITHOUT_XARGS = {
    _SCORING: "its scores are plain; for a method's, use /v1/completions with logprobs",
    "/inference/v1/generate": "put it in sampling_params.extra_args",
    "/cohere/v2/chat": "it runs the server's defaults; use /v1/chat/completions",
    "/cohere/v2/chat/render": "use /v1/chat/completions/render",
}
_OTHERS = ("/invocations", *_WITHOUT_XARGS)


def check_bodies(app: FastAPI, decodes: bool) -> None:
    """`decodes` is false without `--decoding`, when only our methods and modes are refused."""

    async def check(request: Request) -> None:
        try:
            body = await request.json()  # Starlette parses it once
        except (RuntimeError, ValueError):
            return  # a form, or a body that vLLM will refuse itself
        if isinstance(body, dict):
            with as_http_error():
                _check(body, request.scope["route"].path, decodes)

    for route in app.routes:
        if isinstance(route, APIRoute) and (
            route.path in _OTHERS or (route.path.startswith("/v1") and route.body_field)
        ):
            dependency = get_parameterless_sub_dependant(depends=Depends(check), path=route.path)
            route.dependant.dependencies.append(dependency)


def refuse_dropped_options(dropped: dict[str, Any], by: str, instead: str | None = None) -> None:
    for key, value in our_keys(dropped).items():
        parse_options({key: value})  # a misspelling is told first
        raise UserError(f"{by} would ignore {key}: {instead or 'put it in vllm_xargs'}.")


def _check(body: dict[str, Any], path: str, decodes: bool) -> None:
    xargs = body["vllm_xargs"] if isinstance(body.get("vllm_xargs"), dict) else {}
    instead = _WITHOUT_XARGS.get(path)
    dropped = body | xargs if instead else body
    if not decodes:
        return require_stock(dropped)
    if path == _SCORING and dropped.get("decoding") == PLAIN:
        dropped = {key: value for key, value in dropped.items() if key != "decoding"}
    refuse_dropped_options(dropped, path, instead)

    # vLLM would turn `true` into 1, and refuse a null or a huge integer without naming the key.
    for key, value in our_keys(xargs).items():
        if not isinstance(value, str):
            parse_options({key: json.dumps(value) if isinstance(value, bool | NoneType) else value})
