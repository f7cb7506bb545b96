"""Sends comments down a stream whose text is held back, so that no proxy takes it for dead.

vLLM's own keep-alives are off by default, and cover only two of its routes.
"""

import asyncio
from contextlib import suppress
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

DEFAULT_SECONDS = 10
_COMMENT = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}


class _Reply:
    def __init__(self, send: Send, seconds: float) -> None:
        self._send, self._seconds = send, seconds
        self._is_open_stream = False
        self._has_ended = False
        self._ticking: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._ticking is None and not self._has_ended:  # a background response outlives it
            self._ticking = asyncio.create_task(self._tick())

    def end(self) -> None:
        self._has_ended = True
        if self._ticking is not None:
            self._ticking.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = Headers(raw=message["headers"]).get("content-type", "")
            await self._send(message)
            self._is_open_stream = kind.startswith("text/event-stream")
        else:
            self._is_open_stream &= message.get("more_body", False)
            await self._send(message)

    async def _tick(self) -> None:
        with suppress(OSError):  # the client has gone, which the route sees for itself
            while True:
                await asyncio.sleep(self._seconds)
                if self._is_open_stream:
                    await self._send(dict(_COMMENT))


_reply: ContextVar[_Reply | None] = ContextVar("eaacd_reply", default=None)


def start() -> None:
    """For the HTTP request that is being served, if there is one, until its reply ends."""
    if reply := _reply.get():
        reply.start()


class KeepAlive:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self.app, self.seconds = app, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        reply = _Reply(send, self.seconds)
        token = _reply.set(reply)
        try:
            await self.app(scope, receive, reply.send)
        finally:
            _reply.reset(token)
            reply.end()
