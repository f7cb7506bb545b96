"""Holds a stream's deltas back while an observer asks, then releases them as they were generated.

vLLM's tool and reasoning parsers expect a token or two at a time: several lose a call that comes
as one delta.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestState

from eaacd_vllm.api import keep_alive
from eaacd_vllm.upstream.patching import check, patch

_HELD = "eaacd_held"  # our attribute on a `RequestState`


class _Held(NamedTuple):
    still_holds: Callable[[], bool]
    deltas: list[RequestOutput]


def patch_holding() -> None:
    check("queue_without_merging", "dequeue_in_order")
    patch(hold_deltas)


def hold(state: RequestState, still_holds: Callable[[], bool]) -> None:
    if state.output_kind != RequestOutputKind.DELTA or state.queue is None:
        state.output_kind = RequestOutputKind.FINAL_ONLY
        return
    setattr(state, _HELD, _Held(still_holds, []))
    if not isinstance(state.queue, _InOrder):  # the samples of `n` share one
        collector: type = type(state.queue)
        state.queue.__class__ = _in_order(collector)
        state.queue.waiting = deque()
    keep_alive.start()


def hold_deltas(make: Any, self: RequestState, *args: Any, **kwargs: Any) -> Any:
    output, held = make(self, *args, **kwargs), getattr(self, _HELD, None)
    if output is None or held is None:
        return output
    (last,) = output.outputs
    if held.still_holds() and not last.finished():
        held.deltas.append(output)
        return None
    earlier, held.deltas[:] = held.deltas[:], []
    if earlier and getattr(last, "is_withheld", False):
        # The prompt's scores came with the first delta, and are no part of the answer.
        output.prompt_logprobs = earlier[0].prompt_logprobs
        output.prompt_token_id_logprobs = earlier[0].prompt_token_id_logprobs
        return output
    for delta in earlier:
        if last.finished():  # a released delta's own verdict, on half an answer, would mislead
            delta.outputs[0].fields, delta.outputs[0].is_final = getattr(last, "fields", {}), True
        self.queue.put(delta)
    return output


class _InOrder:
    """For vLLM's `RequestOutputCollector`, which merges whatever its reader has yet to take."""

    output: Any
    waiting: deque[RequestOutput]

    def put(self, output: Any) -> None:
        if self.output is None or isinstance(output, Exception):
            super().put(output)  # type: ignore[misc]
        else:
            self.waiting.append(output)

    async def get(self) -> Any:
        return self._then_the_next(await super().get())  # type: ignore[misc]

    def get_nowait(self) -> Any:
        return self._then_the_next(super().get_nowait())  # type: ignore[misc]

    def _then_the_next(self, taken: Any) -> Any:
        if self.waiting and self.output is None:
            self.put(self.waiting.popleft())
        return taken


@functools.cache
def _in_order(collector: type) -> type:
    return type(f"InOrder{collector.__name__}", (_InOrder, collector), {})
