"""Sends comments down a stream that has gone quiet, so that no proxy takes a held one for dead.

vLLM's own keep-alives are off by default, and cover only two of its routes.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DEFAULT_SECONDS = 10
_COMMENT = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}


class KeepAlive:
    """ASGI middleware. It does nothing unless `may_hold()`."""

    def __init__(self, app: ASGIApp, seconds: float, may_hold: Callable[[], bool]) -> None:
        self.app, self.seconds, self.may_hold = app, seconds, may_hold

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not self.may_hold():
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
