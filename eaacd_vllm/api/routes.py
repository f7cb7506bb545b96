"""The routes under /v1/decoding, a prefix that vLLM's API key guards."""

import json
from collections.abc import Callable
from types import NoneType
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.routing import APIRoute

from eaacd_vllm.api.explain import explain
from eaacd_vllm.api.metrics import Metrics, RefreshOnScrape
from eaacd_vllm.api.serving import BadRequest, require_json
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import our_keys, parse_options


def attach_routes(app: FastAPI, admission: Callable[[], Any]) -> None:
    """`admission` returns the engine's `Admission`, which exists once the app is serving."""
    app.add_middleware(RefreshOnScrape, metrics=Metrics(app.state, admission))

    @app.get("/v1/decoding")
    async def describe() -> dict[str, Any]:
        """The checkpoint, its dtype, the methods on offer and the default options."""
        server = admission().server
        return {
            "model": admission().model,
            "dtype": str(app.state.engine_client.model_config.dtype).removeprefix("torch."),
            "methods": server.methods,
            "defaults": server.defaults.model_dump(),
        }

    @app.post("/v1/decoding/explain", dependencies=[Depends(require_json)], response_model=None)
    async def explain_completion(body: dict[str, Any], request: Request) -> Response | None:
        """A completion or chat completion, with a per-token trace in each choice."""
        return await explain(body, request, admission())

    for route in app.routes:
        if isinstance(route, APIRoute) and route.path.startswith("/v1") and route.body_field:
            check = get_parameterless_sub_dependant(depends=Depends(_check_types), path=route.path)
            route.dependant.dependencies.append(check)


async def _check_types(request: Request) -> None:
    """vLLM's schema would turn `true` into 1, and refuse a null without saying what is allowed."""
    try:
        xargs = (await request.json())["vllm_xargs"]  # FastAPI has parsed it already
        odd = {k: v for k, v in our_keys(xargs).items() if isinstance(v, bool | dict | NoneType)}
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return  # no options, or a body that vLLM will refuse itself
    try:
        if odd:
            parse_options({key: json.dumps(value) for key, value in odd.items()})
    except UserError as error:
        raise BadRequest(str(error)) from None
