"""One choice of a request: feeds its observers' readers, and says which outputs may go out."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.outputs import CompletionOutput

from eaacd_vllm.api.replies.editing import Editor
from eaacd_vllm.api.replies.transcript import Part, Transcript
from eaacd_vllm.api.requests.state import ApiRequest
from eaacd_vllm.observers.base import Ending
from eaacd_vllm.upstream.parsers import Parsed, Parsing

DECLINED = "content_filter"
_INTERRUPTED = ("abort", "error")
_UNCUTTABLE = {"routed_experts", "sampling_mask", "aux_objects"}  # records of every token


@dataclass(repr=False)
class ObservedOutput(CompletionOutput):
    """Each of its `fields` is an attribute too, such as `risk`."""

    fields: dict[str, Any] = field(default_factory=dict)
    is_final: bool = False  # whether those describe the whole answer, or only its part so far
    is_edited: bool = False  # it is not simply what the model wrote
    hidden_tokens: int = 0  # that were generated, and that no output holds; known in the last one
    parsed: Parsed | None = None  # what the route's parser must say of it
    parsing: Parsing | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["fields"][name]
        except KeyError:
            raise AttributeError(name) from None


class Answer:
    """Call `add` with each delta, or with the one whole output. After that, and whenever what it
    waits for is done, call `advance` and then `take`."""

    def __init__(self, request: ApiRequest, index: int, is_whole: bool) -> None:
        assert request.asked is not None
        self._request, self._index, self._is_whole = request, index, is_whole
        self._readers = {each.name: each.reader(request.asked) for each in request.observers}
        self._outputs: list[CompletionOutput] = []  # all that it was given
        self._steps_read = self._outputs_sent = self._tokens_sent = 0
        self._logprobs: list[Any] = []
        self._logprob = 0.0
        self.is_done = False

        self._parsing, self._transcript, self._editor = None, None, None
        if reading := [self._readers[o.name] for o in request.observers if o.reads_text]:
            self._parsing = request.parser and Parsing(request.parser, request.asked.prompt)
            self._transcript = Transcript(request, self._parsing, reading)
            if editing := [reader for reader in reading if reader.edits]:
                self._editor = Editor(self._transcript, editing)

    @property
    def declines(self) -> bool:
        """Whether it will be declined, whatever else is generated."""
        return any(reader.declines for reader in self._readers.values())

    @property
    def holds(self) -> bool:
        return any(reader.holds for reader in self._readers.values())

    def add(self, output: CompletionOutput) -> None:
        self._outputs.append(output)
        steps = self._request.steps[self._index]
        for tokens, numbers in steps[self._steps_read :]:
            for name, reader in self._readers.items():
                reader.add(tokens, numbers.get(name))
        self._steps_read = len(steps)
        if self._transcript:
            self._logprobs += output.logprobs or ()
            parser = self._request.parser
            self._transcript.add(output, self._is_whole and not (parser and parser.by_token))

    def advance(self) -> list[Future]:
        """What its readers are waiting for."""
        return [future for reader in self._readers.values() if (future := reader.advance())]

    def take(self, is_waiting: bool) -> list[ObservedOutput]:
        last = self._outputs[-1]
        if last.finish_reason in _INTERRUPTED and not self.declines:
            if self.holds or self._editor:  # nothing has judged half an answer
                return [self._instead("", last.finish_reason)]
        elif not last.finished() or is_waiting:
            return [] if self.holds else self._released(has_ended=False)
        elif (replacement := self._finish()) is not None:
            return [self._instead(replacement, DECLINED)]
        self.is_done = True
        return self._released(has_ended=True)

    def _finish(self) -> str | None:
        """The text that replaces the answer, if any."""
        calls_tools = self._transcript is not None and self._transcript.calls_tools
        ending = Ending(self._only_calls_tools, calls_tools)
        verdicts = [reader.finish(ending) for reader in self._readers.values()]
        return next((verdict for verdict in verdicts if verdict is not None), None)

    def _only_calls_tools(self) -> bool:
        parser, asked = self._request.parser, self._request.asked
        if not (asked and parser and parser.offers_tools):
            return False
        text = "".join(output.text for output in self._outputs)
        tokens = [token for output in self._outputs for token in output.token_ids]
        parsed = Parsing(parser, asked.prompt).whole(text, tokens)
        return bool(parsed.tool_calls) and not (parsed.content or "").strip()

    def _released(self, has_ended: bool) -> list[ObservedOutput]:
        """Held deltas leave one by one, since some parsers lose a call that comes all at once."""
        if self._transcript is None:
            ready = self._outputs[self._outputs_sent :]
            self._outputs_sent += len(ready)
            outputs = [ObservedOutput(**vars(output)) for output in ready]
        else:
            parts = self._parts(self._transcript, has_ended)
            ends = [has_ended and count == len(parts) for count in range(1, len(parts) + 1)]
            outputs = [*map(self._output_of, parts, ends)]
        fields = self._fields() if outputs else {}
        for output in outputs:
            self._tokens_sent += len(output.token_ids)
            output.fields, output.is_final = fields, has_ended
        if has_ended:
            outputs[-1].hidden_tokens = self._hidden_tokens()
        return outputs

    def _parts(self, transcript: Transcript, has_ended: bool) -> list[Part]:
        if self._editor:
            parts = [*self._editor.take(has_ended)]
        else:
            parts = [*transcript.parts]
            transcript.parts.clear()
        if not has_ended:
            return parts
        parts = parts or [Part(Parsed(), (), "")]  # to carry the reason why it ended
        if closing := "".join(reader.closing for reader in self._readers.values()):
            parts.append(Part(Parsed(content=closing), (), closing))
        return [_joined(parts)] if self._is_whole and len(parts) > 1 else parts

    def _output_of(self, part: Part, is_last: bool) -> ObservedOutput:
        assert self._transcript is not None
        like, tokens = self._outputs[-1], [self._transcript.tokens[at] for at in part.tokens]
        logprobs = None if like.logprobs is None else like.logprobs[:0]
        if logprobs is not None:
            logprobs.extend([self._logprobs[at] for at in part.tokens])
            chosen = zip(logprobs, tokens, strict=True)
            self._logprob += math.fsum(top[token].logprob for top, token in chosen)
        text = part.text if self._request.engine_request.sampling_params.detokenize else ""
        total = None if logprobs is None else self._logprob
        output = ObservedOutput(self._index, text, tokens, total, logprobs)
        if is_last:
            taken = vars(like).keys() - {"text", "token_ids", "cumulative_logprob", "logprobs"}
            taken -= _UNCUTTABLE if self._editor else set()
            output = replace(output, **{name: getattr(like, name) for name in taken})
        output.parsed, output.parsing = part.parsed, self._parsing
        output.is_edited = self._editor is not None
        return output

    def _instead(self, text: str, reason: str) -> ObservedOutput:
        """Built anew, so that no field of the answer stays, whatever fields vLLM has."""
        self.is_done = True
        for reader in self._readers.values():
            reader.withdraw()
        logprobs: Any = None if self._outputs[-1].logprobs is None else []
        return ObservedOutput(
            *(self._index, text, [], None, logprobs),
            finish_reason=reason,
            fields=self._fields(),
            is_final=True,
            is_edited=True,
            hidden_tokens=self._hidden_tokens(),
            parsed=Parsed(content=text),
            parsing=self._parsing,
        )

    def _fields(self) -> dict[str, Any]:
        return {k: v for reader in self._readers.values() for k, v in reader.fields().items()}

    def _hidden_tokens(self) -> int:
        return sum(len(output.token_ids) for output in self._outputs) - self._tokens_sent


def _joined(parts: Sequence[Part]) -> Part:
    reasoning = "".join(part.parsed.reasoning or "" for part in parts)
    content = "".join(part.parsed.content or "" for part in parts)
    calls = [call for part in parts for call in part.parsed.tool_calls or ()]
    tokens = [place for part in parts for place in part.tokens]
    text = "".join(part.text for part in parts)
    return Part(Parsed(reasoning or None, content or None, calls), tokens, text)
