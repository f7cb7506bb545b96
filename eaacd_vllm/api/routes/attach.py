"""The routes under /v1/decoding, a prefix that vLLM's API key guards."""

from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response

from eaacd_vllm.api.replies.keep_alive import DEFAULT_SECONDS, KeepAlive
from eaacd_vllm.api.routes.api_key import guard_routes
from eaacd_vllm.api.routes.explain import explain
from eaacd_vllm.api.routes.ground import ground
from eaacd_vllm.api.routes.health import ReportSelfCheck
from eaacd_vllm.errors import UserError
from eaacd_vllm.models.identity import weights_fingerprint
from eaacd_vllm.upstream.serving import Engine, require_json, until_disconnected


def attach_routes(app: FastAPI, admission: Callable[[], Any]) -> None:
    """`admission` returns the engine's `Admission`, which exists once the app is serving."""
    app.add_middleware(ReportSelfCheck, engine=lambda: Engine(app.state))
    seconds = app.state.args.sse_keep_alive_interval or DEFAULT_SECONDS
    app.add_middleware(KeepAlive, seconds, may_hold=lambda: bool(admission().server.switches))
    guard_routes(app)

    @app.get("/v1/decoding")
    def describe() -> dict[str, Any]:
        """The checkpoint, its dtype, the methods on offer and the default options."""
        server, model = admission().server, admission().model_config
        try:
            identity = weights_fingerprint(model)
        except UserError:  # only a risk model needs it
            identity = None
        return {
            "model": admission().model,
            "fingerprint": identity,
            "dtype": str(model.dtype).removeprefix("torch."),
            "methods": server.methods,
            "defaults": server.defaults.model_dump(),
            "observers": {name: admission().observers[name].describe() for name in server.switches},
            "risk_layers": server.startup.risk_layers,
        }

    @app.post("/v1/decoding/explain", dependencies=[Depends(require_json)], response_model=None)
    async def explain_completion(body: dict[str, Any], request: Request) -> Response | None:
        """A completion or chat completion, with a per-token trace in each choice."""
        return await explain(body, request)

    @app.post("/v1/decoding/ground", dependencies=[Depends(require_json)], response_model=None)
    @until_disconnected
    async def ground_message(body: dict[str, Any], raw_request: Request) -> Response | None:
        """The sentences of a chat's last message, each judged against the sources."""
        return await ground(body, raw_request, admission())
