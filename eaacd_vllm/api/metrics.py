"""`eaacd_*` on vLLM's /metrics. Workers are asked when it is scraped, never in a step."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter, Histogram
from starlette.types import ASGIApp, Receive, Scope, Send

from eaacd_vllm.messages import COUNTERS

logger = logging.getLogger(f"vllm.{__name__}")

_PATIENCE_SECONDS = 2.0  # a busy engine answers between steps; a late answer counts next time
_LABELS = ("model_name", "method")
_HELP = {
    "requests": "Requests, counting each prompt.",
    "requests_without_passage": "Requests decoded plainly, since this default needs a passage.",
    "declined": "Answers withheld for their risk.",
    **COUNTERS,
}


@functools.cache
def _counters() -> dict[str, Counter]:
    """Not at import: a server without `--decoding` shows none of ours."""
    return {name: Counter(f"eaacd_{name}", text, _LABELS) for name, text in _HELP.items()}


@functools.cache
def risks() -> Histogram:
    buckets = [step / 20 for step in range(1, 21)]
    return Histogram("eaacd_risk", "The risk of each finished answer.", _LABELS, buckets=buckets)


def counter(name: str, model: str, method: str) -> Counter:
    return _counters()[name].labels(model, method)


class Metrics:
    def __init__(self, engine: Callable[[], Any]) -> None:
        """`engine` returns a `serving.Engine`, once the app is serving."""
        self.engine = engine
        self._refreshing: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._collect())
        await asyncio.wait([self._refreshing], timeout=_PATIENCE_SECONDS)

    async def _collect(self) -> None:
        """Increments, not totals, so that several API processes add up to the right figure."""
        engine = self.engine()
        try:
            increments = await engine.call("take_decoding_counts")
        except Exception:  # /metrics must outlive the engine
            logger.exception("Could not read the decoding counters.")
            return
        for method, counts in increments.items():
            for name in _HELP:  # so that every series starts at 0
                counter(name, engine.model_name, method).inc(counts.get(name, 0))


class RefreshOnScrape:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            await self.metrics.refresh()
        await self.app(scope, receive, send)
