"""Makes the API key guard every route but a few that only read.

vLLM guards a list of prefixes. That leaves open `/invocations`, `/generative_scoring` and
`/health_generate`, which run the model, routes such as `/sleep`, which control the engine, and the
tokenizer's routes, which give away the chat template and any system prompt in it.
"""

from collections.abc import Awaitable

from fastapi import FastAPI
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

# What probes, scrapers and routers call without a key. A route that vLLM adds later is guarded.
OPEN = frozenset(
    {"health", "ping", "ready", "readyz", "metrics", "load", "version"}
    | {"docs", "redoc", "openapi.json", "static"}
)


def guard_routes(app: FastAPI) -> None:
    if keys := [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]:
        app.add_middleware(_RequireKey, tokens=keys)


class _RequireKey(AuthenticationMiddleware):
    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan" or scope.get("method") == "OPTIONS":
            return self.app(scope, receive, send)
        first_part = get_route_path(scope).removeprefix("/").partition("/")[0]
        if first_part in OPEN or self.verify_token(Headers(scope=scope)):
            return self.app(scope, receive, send)
        return JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
