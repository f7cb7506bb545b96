"""Holds a stream's deltas back while an observer asks, then releases them as they were generated.

vLLM's tool and reasoning parsers expect a token or two at a time: several lose a call that comes
as one delta.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.output_processor import RequestState

from eaacd_vllm.api.replies import keep_alive
from eaacd_vllm.api.replies.editing import Editor
from eaacd_vllm.upstream.patching import check, patch

_HELD = "eaacd_held"  # our attribute on a `RequestState`


class _Held(NamedTuple):
    still_holds: Callable[[], bool]
    editor: Editor | None
    deltas: deque[RequestOutput]


def patch_holding() -> None:
    check("queue_without_merging", "dequeue_in_order")
    patch(hold_deltas)


def hold(state: RequestState, still_holds: Callable[[], bool], editor: Editor | None) -> None:
    if state.output_kind != RequestOutputKind.DELTA or state.queue is None:
        state.output_kind = RequestOutputKind.FINAL_ONLY
        return
    setattr(state, _HELD, _Held(still_holds, editor, deque()))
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
    if getattr(last, "is_withheld", False):
        if held.deltas:  # the prompt's scores came with the first, and are no part of the answer
            _move_prompt_scores(held.deltas[0], to=output)
        held.deltas.clear()
        return output
    held.deltas.append(output)
    if held.still_holds() and not last.finished():
        return None
    released = list(_release(held, last.finished()))
    for delta in released[:-1]:
        if last.finished():  # a released delta's own verdict, on half an answer, would mislead
            delta.outputs[0].fields, delta.outputs[0].is_final = getattr(last, "fields", {}), True
        self.queue.put(delta)
    return released[-1] if released else None


def _release(held: _Held, has_ended: bool) -> Iterator[RequestOutput]:
    """The deltas that may go, of which the last may be only the start of one."""
    while held.deltas:
        delta = held.deltas.popleft()
        if held.editor is None:
            yield delta
            continue
        part, rest = held.editor.take(delta.outputs[0], has_ended)
        if rest is not None:
            held.deltas.appendleft(copy.copy(delta))
            held.deltas[0].outputs = [rest]
        if part.text or part.token_ids or part.finished():
            if rest is not None:
                held.deltas[0].prompt_logprobs = held.deltas[0].prompt_token_id_logprobs = None
            delta.outputs = [part]
            yield delta
        elif rest is None:
            if not held.deltas:  # kept, empty, in case it has the prompt's scores
                delta.outputs = [part]
                held.deltas.append(delta)
                return
            _move_prompt_scores(delta, to=held.deltas[0])
        if rest is not None:
            return


def _move_prompt_scores(delta: RequestOutput, to: RequestOutput) -> None:
    to.prompt_logprobs = delta.prompt_logprobs
    to.prompt_token_id_logprobs = delta.prompt_token_id_logprobs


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
