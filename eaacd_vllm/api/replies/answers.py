"""Feeds each answer to its observers' readers, and puts their result on vLLM's output.

This is beneath every route, so one that knows nothing of observers cannot leak a declined answer.
"""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from eaacd_vllm.api.replies import holding, parsers
from eaacd_vllm.api.replies.content import Content, Spelled
from eaacd_vllm.api.replies.editing import Editor
from eaacd_vllm.api.requests.admission import Admission
from eaacd_vllm.messages import Admitted
from eaacd_vllm.observers import channel
from eaacd_vllm.observers.base import Ending
from eaacd_vllm.upstream.patching import check, patch

DECLINED = "content_filter"
_INTERRUPTED = ("abort", "error")
_ADMISSION, _ANSWER = "eaacd_admission", "eaacd_answer"  # our attributes on vLLM's objects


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
    def __init__(self, admission: Admission, admitted: Admitted, request: Any) -> None:
        """`request` is vLLM's `EngineCoreRequest`."""
        prompt, adapter = request.prompt_token_ids, request.lora_request
        asked = admission.as_asked(admitted, request.sampling_params, prompt, adapter)
        observers = [admission.observers[name] for name in admitted.observers]
        self._readers = {observer.name: observer.reader(asked) for observer in observers}
        self._senders = [o.name for o in observers if o.has_numbers(asked.options)]
        self._text_readers = [self._readers[o.name] for o in observers if o.reads_text]
        self._parser = parsers.current()
        self._content, self.editor = None, None
        if self._text_readers:
            self._content = Content(admission.tokenizer, request, self._parser)
            if editing := [reader for reader in self._text_readers if reader.edits]:
                self.editor = Editor(self._content, editing)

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
        if self._content is not None:
            ends, at_stop = step.finish_reason is not None, step.finish_reason == FinishReason.STOP
            self._add_text(self._content.read(tokens, ends, at_stop))

    def observed(self, output: CompletionOutput, state: RequestState) -> CompletionOutput:
        replacement, reason = None, DECLINED
        if output.finish_reason in _INTERRUPTED:  # nothing has judged half an answer
            replacement, reason = "" if self.holds or self.editor else None, output.finish_reason
        elif output.finished():
            replacement = self._finish(state.detokenizer)
        for reader in self._readers.values() if replacement is not None else ():
            reader.withdraw()
        fields = {k: v for reader in self._readers.values() for k, v in reader.fields().items()}
        if replacement is not None:
            # Built anew, so that no field of the answer stays, whatever fields vLLM has.
            logprobs: Any = None if output.logprobs is None else []
            blank: Any = output.index, replacement, [], None, logprobs, None, reason
            return ObservedOutput(*blank, fields=fields, is_final=True, is_withheld=True)
        if self.editor and state.output_kind != RequestOutputKind.DELTA:
            output, _ = self.editor.take(output, has_ended=True)
        if not (fields or self.holds or self.editor):
            return output
        return ObservedOutput(**vars(output), fields=fields, is_final=output.finished())

    def _add_text(self, spelled: Iterable[Spelled]) -> None:
        for tokens, text in spelled:
            for reader in self._text_readers:
                reader.add_text(tokens, text)

    def _finish(self, said: Any) -> str | None:
        """The text that replaces the answer, if any. `said` is its detokenizer."""
        if self._content is not None:
            self._add_text(self._content.finish())
        text, parser = getattr(said, "output_text", ""), self._parser  # a request may want none
        ending = Ending(
            lambda: parser is not None and parser.only_calls_tools(text, said.output_token_ids),
            calls_tools=self._content is not None and self._content.calls_tools,
        )
        verdicts = [reader.finish(ending) for reader in self._readers.values()]
        return next((verdict for verdict in verdicts if verdict is not None), None)


class _ReadBack:
    """Stands for the `Answer` to a message that is only read. Its route needs just the numbers."""

    holds, editor, numbers = False, None, None

    def read(self, step: Any) -> None:
        if step.prompt_token_id_logprobs is not None:
            (self.numbers,), _ = channel.unpack(step.prompt_token_id_logprobs, 1)
            step.prompt_token_id_logprobs = None

    def observed(self, output: CompletionOutput, state: RequestState) -> CompletionOutput:
        return ObservedOutput(**vars(output), fields={"numbers": self.numbers})


_prepared: ContextVar[Answer | None] = ContextVar("eaacd_prepared_answer", default=None)


def patch_outputs() -> None:
    patch(prepare_answer)
    patch(start_answer)
    check("read_observers_numbers")
    patch(add_observers_fields)
    patch(keep_latest_fields)
    holding.patch_holding()


def read_with(processor: OutputProcessor, admission: Admission) -> None:
    setattr(processor, _ADMISSION, admission)


async def prepare_answer(add: Any, self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """A reader of text may index long passages. In the event loop, that would stall streams."""
    admission, answer = getattr(self.output_processor, _ADMISSION, None), None
    names = Admitted.observers_of(request.sampling_params)
    if admission and any(admission.observers[name].reads_text for name in names):
        answer = await asyncio.to_thread(_new_answer, admission, request)
    token = _prepared.set(answer)
    try:
        await add(self, request, *args, **kwargs)
    finally:
        _prepared.reset(token)


def _new_answer(admission: Admission, request: Any) -> Any:
    admitted = Admitted.of(request.sampling_params)
    assert admitted is not None
    return _ReadBack() if admitted.read_back else Answer(admission, admitted, request)


def start_answer(add: Any, self: OutputProcessor, request: Any, *args: Any, **kwargs: Any) -> None:
    is_new = not self.has_request(request.request_id)  # else its prompt is streaming in
    add(self, request, *args, **kwargs)
    if not (is_new and Admitted.observers_of(request.sampling_params)):
        return
    answer = _prepared.get() or _new_answer(getattr(self, _ADMISSION), request)
    state = self.request_states[request.request_id]
    vars(state).update({_ANSWER: answer, "logprobs_processor": _Reading(state, answer)})
    if answer.holds or answer.editor:
        holding.hold(state, lambda: answer.holds, answer.editor)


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
