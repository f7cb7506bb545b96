"""The routes under /v1/decoding, a prefix that vLLM's API key guards."""

from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response

from eaacd_vllm.api.explain import explain
from eaacd_vllm.api.metrics import Metrics, RefreshOnScrape
from eaacd_vllm.api.serving import require_json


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
