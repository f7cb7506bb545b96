"""`eaacd_*` counters on vLLM's /metrics. Workers are asked when it is scraped, never in a step."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter
from starlette.types import ASGIApp, Receive, Scope, Send

from eaacd_vllm.api.serving import Engine
from eaacd_vllm.messages import COUNTERS

logger = logging.getLogger(f"vllm.{__name__}")

_PATIENCE_SECONDS = 2.0  # a busy engine answers between steps; a late answer counts next time
_HELP = {"requests": "Requests, counting each prompt.", **COUNTERS}


class Metrics:
    def __init__(self, state: Any, admission: Callable[[], Any]) -> None:
        self.state, self.admission = state, admission
        self.counters = {
            name: Counter(f"eaacd_{name}", text, ["model_name", "method"])
            for name, text in _HELP.items()
        }
        self._refreshing: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._collect())
        await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)

    async def _collect(self) -> None:
        """Increments, not totals, so that several API processes add up to the right figure."""
        engine = Engine(self.state)
        try:
            increments = await engine.call("take_decoding_counts")
        except Exception:  # /metrics must outlive the engine
            logger.exception("Could not read the decoding counters.")
            return
        for method, counts in increments.items():
            counts["requests"] = self.admission().requests.pop(method, 0)
            for name, count in counts.items():
                self.counters[name].labels(engine.model_name, method).inc(count)


class RefreshOnScrape:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            await self.metrics.refresh()
        await self.app(scope, receive, send)
