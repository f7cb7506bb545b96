"""Feeds each answer to its observers' readers, and puts their result on vLLM's output.

This is beneath every route, so one that knows nothing of observers cannot leak a declined answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from eaacd_vllm.api import holding, tool_calls
from eaacd_vllm.api.admission import as_asked
from eaacd_vllm.messages import Admitted
from eaacd_vllm.observers import channel
from eaacd_vllm.observers.base import Asked, Ending, Observer
from eaacd_vllm.upstream.patching import check, patch

DECLINED = "content_filter"
_INTERRUPTED = ("abort", "error")
_OBSERVERS, _ANSWER = "eaacd_observers", "eaacd_answer"  # our attributes on vLLM's objects


@dataclass(repr=False)
class ObservedOutput(CompletionOutput):
    """Each of its `fields` is an attribute too, such as `risk`."""

    fields: dict[str, Any] = field(default_factory=dict)
    is_final: bool = False  # whether those describe the whole answer, or only its part so far
    is_withheld: bool = False

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["fields"][name]
        except KeyError:
            raise AttributeError(name) from None


class Answer:
    def __init__(self, observers: list[Observer], asked: Asked) -> None:
        self._readers = {observer.name: observer.reader(asked) for observer in observers}
        self._senders = [o.name for o in observers if o.has_numbers(asked.options)]
        self._only_calls_tools = tool_calls.current_test()

    @property
    def holds(self) -> bool:
        return any(reader.holds for reader in self._readers.values())

    def read(self, step: Any) -> None:
        """Takes our numbers out of an `EngineCoreOutput`. vLLM has cut its tokens at any stop."""
        tokens, numbers = step.new_token_ids, {}
        if self._senders and step.prompt_token_id_logprobs is not None:
            parts, scores = channel.unpack(step.prompt_token_id_logprobs, len(self._senders))
            numbers = {name: x[: len(tokens)] for name, x in zip(self._senders, parts, strict=True)}
            step.prompt_token_id_logprobs = scores
        for name, reader in self._readers.items() if tokens else ():
            reader.add(tokens, numbers.get(name))

    def observed(self, output: CompletionOutput, state: RequestState) -> CompletionOutput:
        replacement, reason = None, DECLINED
        if output.finish_reason in _INTERRUPTED:  # nothing has judged half an answer
            replacement, reason = "" if self.holds else None, output.finish_reason
        elif output.finished():
            said = state.detokenizer  # which has no text if the request asked for none
            text = getattr(said, "output_text", "")
            ending = Ending(lambda: self._only_calls_tools(text, said.output_token_ids))
            verdicts = [reader.finish(ending) for reader in self._readers.values()]
            replacement = next((verdict for verdict in verdicts if verdict is not None), None)
        fields = {k: v for reader in self._readers.values() for k, v in reader.fields().items()}
        if replacement is not None:
            # Built anew, so that no field of the answer stays, whatever fields vLLM has.
            logprobs: Any = None if output.logprobs is None else []
            blank: Any = output.index, replacement, [], None, logprobs, None, reason
            return ObservedOutput(*blank, fields=fields, is_final=True, is_withheld=True)
        if not fields and not self.holds:
            return output
        return ObservedOutput(**vars(output), fields=fields, is_final=output.finished())


def patch_outputs() -> None:
    patch(start_answer)
    check("read_observers_numbers")
    patch(add_observers_fields)
    patch(keep_latest_fields)
    holding.patch_holding()


def read_with(processor: OutputProcessor, observers: Mapping[str, Observer]) -> None:
    setattr(processor, _OBSERVERS, observers)


def start_answer(add: Any, self: OutputProcessor, request: Any, *args: Any, **kwargs: Any) -> None:
    is_new = not self.has_request(request.request_id)  # else its prompt is streaming in
    add(self, request, *args, **kwargs)
    if not (is_new and (admitted := Admitted.of(request.sampling_params))):
        return
    observers = [getattr(self, _OBSERVERS)[name] for name in admitted.observers]
    asked = as_asked(admitted, request.sampling_params, request.prompt_token_ids)
    answer, state = Answer(observers, asked), self.request_states[request.request_id]
    vars(state).update({_ANSWER: answer, "logprobs_processor": _Reading(state, answer)})
    if answer.holds:
        holding.hold(state, lambda: answer.holds)


class _Reading:
    """A request's `LogprobsProcessor`, which sees each step up to a stop string, and none after."""

    def __init__(self, state: RequestState, answer: Answer) -> None:
        self._stock, self._answer = state.logprobs_processor, answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def update_from_output(self, step: Any, *args: Any) -> None:
        self._answer.read(step)
        self._stock.update_from_output(step, *args)


def add_observers_fields(create: Any, self: RequestState, *args: Any) -> CompletionOutput:
    output, answer = create(self, *args), getattr(self, _ANSWER, None)
    return answer.observed(output, self) if answer else output


def keep_latest_fields(
    add: Any, self: RequestOutput, later: RequestOutput, aggregate: bool
) -> None:
    """vLLM merges the steps that a slow client has not yet read."""
    add(self, later, aggregate)
    latest = {o.index: o for o in later.outputs if isinstance(o, ObservedOutput)}
    for place, output in enumerate(self.outputs):
        if (last := latest.get(output.index)) is not None:
            ours = {"fields": last.fields, "is_final": last.is_final}
            self.outputs[place] = ObservedOutput(**vars(output) | ours)
