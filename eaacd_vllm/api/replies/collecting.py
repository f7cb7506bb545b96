"""Runs a `Reply` between vLLM's engine and its caller, on a server or offline.

vLLM's one output loop serves every request, so all that we do there is to note a step's numbers.
Readers run in their own request's task, where an exception fails that request alone.
"""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from typing import Any

from vllm.exceptions import GenerationError, RetryableRequestError
from vllm.outputs import RequestOutput

from eaacd_vllm.api.replies.reply import StreamedReply, WholeReply
from eaacd_vllm.api.requests.state import ApiRequest, Step
from eaacd_vllm.errors import Unavailable
from eaacd_vllm.observers import channel

logger = logging.getLogger(f"vllm.{__name__}")


class NotingSteps:
    """A choice's `LogprobsProcessor`, which sees each step up to a stop string, and none after."""

    def __init__(self, stock: Any, request: ApiRequest, index: int) -> None:
        assert request.asked is not None
        self._stock, self._steps = stock, request.steps[index]
        self._is_read_back, options = bool(request.read_back), request.asked.options
        self._senders = [each.name for each in request.observers if each.has_numbers(options)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def update_from_output(self, step: Any, *args: Any) -> None:
        tokens, numbers = step.new_token_ids, {}
        if self._senders and (packed := step.prompt_token_id_logprobs) is not None:
            parts, step.prompt_token_id_logprobs = channel.unpack(packed, len(self._senders))
            rows = None if self._is_read_back else len(tokens)
            # Copies, since vLLM's message would otherwise live as long as the answer.
            numbers = {name: x[:rows].copy() for name, x in zip(self._senders, parts, strict=True)}
        if tokens:
            self._steps.append(Step([*tokens], numbers))
        self._stock.update_from_output(step, *args)


class Collector:
    """Takes the place of vLLM's `RequestOutputCollector` for the task that generates."""

    def __init__(self, stock: Any, request: ApiRequest, engine: Any) -> None:
        self._stock, self._engine, self.request_id = stock, engine, stock.request_id
        self._reply = StreamedReply(request) if request.streams else WholeReply(request)
        self._awaited: set[Future] = set()
        # vLLM merges the deltas of a task that lags, and some parsers then lose a tool call.
        self._deltas: list[RequestOutput] = []
        if request.streams:
            self._stock_put, stock.put = stock.put, self._keep_apart

    def get_nowait(self) -> RequestOutput | None:
        return None  # vLLM then calls `get`

    async def get(self) -> RequestOutput:
        reply, news = self._reply, self._stock.ready
        while not reply.ready:
            await news.wait()
            news.clear()
            results, self._deltas = [self._stock.get_nowait(), *self._deltas], []
            with failing_one_request():
                for result in filter(None, results):
                    reply.add(result)
                self._wake_after(reply.advance())
            while reply.to_stop:
                await self._engine.abort(reply.request.engine_ids[reply.to_stop.pop()], True)
        if reply.stopped and reply.ready[0].finished:
            await self._engine.abort(self.request_id, True)  # else vLLM keeps the samples' parent
        return reply.ready.popleft()

    def close(self) -> None:
        self._reply.close()
        self._stock.close()
        vars(self._stock).pop("put", None)  # a cycle would keep the reply until a full collection

    def _keep_apart(self, result: RequestOutput | Exception) -> None:
        if isinstance(result, Exception):
            return self._stock_put(result)
        self._deltas.append(result)
        self._stock.ready.set()

    def _wake_after(self, futures: list[Future]) -> None:
        loop, news = asyncio.get_running_loop(), self._stock.ready
        for future in {*futures} - self._awaited:
            future.add_done_callback(lambda _: loop.call_soon_threadsafe(news.set))
        self._awaited = {*futures}


def collect_offline(request: ApiRequest, result: RequestOutput) -> RequestOutput:
    """From the request's one, final output."""
    with closing(WholeReply(request)) as reply:
        reply.add(result)
        while futures := reply.advance():
            wait(futures)
        return reply.ready.pop()


@contextmanager
def failing_one_request() -> Iterator[None]:
    """vLLM aborts a request whose task raises one of these, and answers with an error."""
    try:
        yield
    except Unavailable as error:
        raise RetryableRequestError(str(error)) from None
    except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no `Exception`
        logger.exception("Could not read an answer, so its request fails.")
        raise GenerationError(f"Could not read the answer: {type(error).__name__}.") from error
