"""The routes under /v1/decoding, a prefix that vLLM's API key guards."""

from contextlib import suppress
from typing import Any

from fastapi import Depends, FastAPI, Request
from vllm.entrypoints.serve.utils.api_utils import validate_json_request

from eaacd_vllm.api.replies.keep_alive import KeepAlive
from eaacd_vllm.api.requests.admission import admission_of
from eaacd_vllm.api.routes.api_key import guard_routes
from eaacd_vllm.api.routes.explain import explain
from eaacd_vllm.api.routes.ground import ground
from eaacd_vllm.errors import UserError
from eaacd_vllm.models.identity import weights_fingerprint


def attach_routes(app: FastAPI) -> None:
    app.add_middleware(KeepAlive, app.state)
    guard_routes(app)
    app.get("/v1/decoding")(describe)
    for path, route in (("/v1/decoding/explain", explain), ("/v1/decoding/ground", ground)):
        app.post(path, dependencies=[Depends(validate_json_request)], response_model=None)(route)


def describe(request: Request) -> dict[str, Any]:
    """The checkpoint, its dtype, the methods on offer and the default options."""
    admission, fingerprint = admission_of(request.app.state.engine_client), None
    assert admission is not None
    server, model = admission.server, admission.model_config
    with suppress(UserError):  # only a risk model needs it
        fingerprint = weights_fingerprint(model)
    amateurs = {method.amateur for method in server.declarations if method.amateur}
    return {
        "model": admission.model,
        "fingerprint": fingerprint,
        "dtype": str(model.dtype).removeprefix("torch."),
        "methods": server.methods,
        "defaults": server.defaults.model_dump(),
        "observers": {name: admission.observers[name].describe() for name in server.switches},
    } | server.startup.model_dump(include={"risk_layers", *amateurs})
