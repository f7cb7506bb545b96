"""Sends comments down a stream that has gone quiet, so that no proxy takes a held one for dead.

vLLM's own keep-alives are off by default, and cover only two of its routes.
"""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers, State
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eaacd_vllm.api.requests.admission import admission_of

_DEFAULT_SECONDS = 10
_COMMENT = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}


class KeepAlive:
    """ASGI middleware. It does nothing on a server where no observer could hold a stream."""

    def __init__(self, app: ASGIApp, state: State) -> None:
        self.app, self.state = app, state
        self.seconds = state.args.sse_keep_alive_interval or _DEFAULT_SECONDS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission = scope["type"] == "http" and admission_of(self.state.engine_client)
        if not (admission and admission.server.switches):
            return await self.app(scope, receive, send)
        ticking: asyncio.Task[None] | None = None
        is_quiet = True

        async def tick() -> None:
            nonlocal is_quiet
            with suppress(OSError):  # the client has gone, which the route sees for itself
                while True:
                    await asyncio.sleep(self.seconds)
                    if is_quiet:
                        await send(dict(_COMMENT))
                    is_quiet = True

        async def watched_send(message: Message) -> None:
            nonlocal ticking, is_quiet
            if ticking and not message.get("more_body"):
                ticking.cancel()
            await send(message)
            is_quiet = message["type"] == "http.response.start"
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            if kind.startswith("text/event-stream"):
                ticking = asyncio.create_task(tick())

        try:
            await self.app(scope, receive, watched_send)
        finally:
            if ticking:
                ticking.cancel()
