"""Puts the outcome of the workers' self-check on /metrics."""

import asyncio
import logging
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from eaacd_vllm.observers import metrics
from eaacd_vllm.upstream.serving import Engine

logger = logging.getLogger(f"vllm.{__name__}")

_PATIENCE_SECONDS = 2.0  # a busy engine answers between steps; a late answer shows next time


class ReportSelfCheck:
    """ASGI middleware, which asks the workers once, at the first scrape."""

    def __init__(self, app: ASGIApp, engine: Callable[[], Engine]) -> None:
        self.app, self.engine = app, engine
        self._asking: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            self._asking = self._asking or asyncio.create_task(self._ask())
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)
        await self.app(scope, receive, send)

    async def _ask(self) -> None:
        engine = self.engine()
        try:
            failed = await engine.call("self_check_failed")
        except Exception:  # /metrics must outlive the engine
            logger.exception("Could not read the outcome of the self-check.")
        else:
            metrics.self_check_failed().labels(engine.model_name).set(failed)
