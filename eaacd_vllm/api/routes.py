"""The routes under /v1/decoding, a prefix that vLLM's API key guards."""

from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from eaacd_vllm.api.explain import explain
from eaacd_vllm.api.metrics import Metrics, RefreshOnScrape


def attach_routes(app: FastAPI, admission: Callable[[], Any]) -> None:
    """`admission` returns the engine's `Admission`, which exists once the app is serving."""
    app.add_middleware(RefreshOnScrape, metrics=Metrics(app.state, admission))

    @app.get("/v1/decoding")
    async def describe(request: Request) -> dict[str, Any]:
        """The checkpoint, the methods on offer and the default options."""
        server = admission().server
        return {
            "model": request.app.state.engine_client.model_config.model,
            "methods": server.methods,
            "defaults": server.defaults.model_dump(),
        }

    @app.post("/v1/decoding/explain", dependencies=[Depends(validate_json_request)])
    async def explain_completion(body: dict[str, Any], request: Request) -> Response:
        """A completion or chat completion, with a per-token trace in each choice."""
        return await explain(body, request, admission())
