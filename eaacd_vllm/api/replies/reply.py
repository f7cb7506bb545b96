"""A request's answers together: from the engine's outputs to those that its route gets.

This is beneath every route, so one that knows nothing of observers cannot leak a declined answer.
"""

import copy
import logging
from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from vllm.outputs import CompletionOutput, RequestOutput

from eaacd_vllm.api.replies.answer import Answer, ObservedOutput
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.errors import Unavailable

logger = logging.getLogger(f"vllm.{__name__}")


class Reply:
    """Call `add` with each of the engine's outputs. After that, and whenever what it waits for is
    done, call `advance`. Then take from `ready`, and stop the choices in `to_stop`."""

    def __init__(self, request: ApiRequest) -> None:
        self.request = request
        self.ready: deque[RequestOutput] = deque()
        self.to_stop: list[int] = []
        self.stopped: set[int] = set()  # all that have been in `to_stop`

    def add(self, result: RequestOutput) -> None:
        raise NotImplementedError

    def advance(self) -> list[Future]:
        """What its readers are waiting for."""
        raise NotImplementedError

    def close(self) -> None:
        assert self.request.asked is not None
        for observer in self.request.observers:
            observer.forget(self.request.asked)

    def _stop_if_declined(self, index: int, answer: Answer) -> None:
        if answer.declines and index not in self.stopped:
            self.stopped.add(index)
            self.to_stop.append(index)


class StreamedReply(Reply):
    def __init__(self, request: ApiRequest) -> None:
        super().__init__(request)
        self._answers: dict[int, Answer] = {}
        self._firsts: dict[int, RequestOutput] = {}  # by choice; these have the prompt's scores

    def add(self, result: RequestOutput) -> None:
        self._latest = result
        for output in result.outputs:
            if output.index not in self._answers:
                self._answers[output.index] = Answer(self.request, output.index, is_whole=False)
                self._firsts[output.index] = result
            self._answers[output.index].add(output)

    def advance(self) -> list[Future]:
        waiting = []
        for index, answer in self._answers.items():
            if answer.is_done:
                continue
            waiting += (own := answer.advance())
            self._stop_if_declined(index, answer)
            self.ready += map(self._result_of, answer.take(is_waiting=bool(own)))
        if self.ready and self._latest.finished:
            self.ready[-1].finished = all(answer.is_done for answer in self._answers.values())
        return waiting

    def _result_of(self, output: ObservedOutput) -> RequestOutput:
        result, first = copy.copy(self._latest), self._firsts.pop(output.index, None)
        result.outputs, result.finished = [output], False
        result.prompt_logprobs = first and first.prompt_logprobs
        result.prompt_token_id_logprobs = first and first.prompt_token_id_logprobs
        return result


class WholeReply(Reply):
    """A parser may read a whole answer otherwise than its tokens, so each is judged once complete.
    If it comes in deltas, a *preview* reads those first. That has most verdicts ready by the end,
    and can stop an answer that will be declined."""

    def __init__(self, request: ApiRequest) -> None:
        super().__init__(request)
        self._whole: RequestOutput | None = None
        self._previews: dict[int, Answer | None] = {}  # None once it has failed
        self._answers: dict[int, Answer] = {}
        self._outputs: dict[int, ObservedOutput] = {}

    def add(self, result: RequestOutput) -> None:
        deltas, result.outputs = result.outputs, [*map(_extendable, result.outputs)]
        if self._whole is None:
            self._whole = result
        else:
            self._whole.add(result, aggregate=True)
        for delta, index in ((delta, delta.index) for delta in deltas):
            if not delta.finished():
                self._preview(delta)
            elif (preview := self._previews.pop(index, None)) and index in self.stopped:
                self._answers[index] = preview
                preview.add(delta)
            else:
                self._answers[index] = answer = Answer(self.request, index, is_whole=True)
                answer.add(next(each for each in self._whole.outputs if each.index == index))

    def advance(self) -> list[Future]:
        waiting, parser = [], self.request.parser
        for index, preview in self._previews.items():
            waiting += preview.advance() if preview else []
            # What streams as content may yet be a call, so with tools only the whole can tell.
            if preview and not (parser and parser.offers_tools):
                self._stop_if_declined(index, preview)
        for index, answer in self._answers.items():
            if not answer.is_done:
                waiting += (own := answer.advance())
                if not own:
                    (self._outputs[index],) = answer.take(is_waiting=False)
        whole = self._whole
        if whole and whole.finished and len(self._outputs) == len(whole.outputs):
            whole.outputs = [output for _, output in sorted(self._outputs.items())]
            self.ready.append(whole)
        return waiting

    def _preview(self, delta: CompletionOutput) -> None:
        if delta.index not in self._previews:
            self._previews[delta.index] = Answer(self.request, delta.index, is_whole=False)
        try:
            if preview := self._previews[delta.index]:
                preview.add(delta)
        except Unavailable:
            raise
        except Exception:  # some parsers cannot stream; any other fault will recur in the whole
            logger.debug("Could not preview an answer.", exc_info=True)
            self._previews[delta.index] = None
            if delta.index in self.stopped:
                raise


def _extendable(output: CompletionOutput) -> CompletionOutput:
    """A copy, since vLLM merges later deltas into the first."""
    logprobs = None if output.logprobs is None else output.logprobs[:]
    return replace(output, token_ids=[*output.token_ids], logprobs=logprobs)
