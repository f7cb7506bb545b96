"""One method's scores and answers, from the journal if it has them and else from the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from numpy.typing import NDArray

from eaacd_vllm.cli.common import stops
from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.journal import Journal, key_of, pack_state, unpack_state
from eaacd_vllm.cli.common.prompts import Prompts, Tokens, shared_length, token_logprobs
from eaacd_vllm.cli.endorse.endorsement import Endorser, supported_facts, with_facts
from eaacd_vllm.cli.eval.data.tasks import Task
from eaacd_vllm.cli.eval.run.contenders import PLAIN, Contender
from eaacd_vllm.observers.risk.model import LOWEST_LOGPROB, Trace


@dataclass(frozen=True)
class Score:
    logprobs: list[float]  # one for each token of a choice
    seconds: float


@dataclass(frozen=True)
class Reply:
    text: str
    confidence: float  # its tokens' mean log-probability; for Self-Endorsement, its support
    seconds: float
    trace: Trace = field(default_factory=list)
    cut: bool | None = None  # by the token limit; None where the journal does not say
    hidden_means: dict[int, NDArray] = field(default_factory=dict)  # by layer


@dataclass(frozen=True)
class ItemJob:
    """One item's work, planned before the clock starts."""

    run: Callable[[], Sequence[Score] | Reply | None]  # None if the prompt is too long
    context: Tokens  # what it will read from the prefix cache; empty if the journal has it all


@dataclass(frozen=True)
class _Request:
    xargs: Json
    identity: object  # what the journal hashes, with the tokens


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    seed: int = 0

    def fields(self, context: Tokens, draw: int) -> Json:
        """Of a request; none if it is greedy. All methods share a seed, which pairs their luck."""
        if not self.temperature:
            return {}
        seed = int(key_of(self.seed, context, draw)[:15], 16)
        whole = {"top_p": 1, "top_k": 0, "min_p": 0}  # whatever a generation config would set
        return {"temperature": self.temperature, "seed": seed} | whole


GREEDY = Sampling()


class Asker:
    def __init__(
        self,
        method: Contender,
        task: Task,
        prompts: Prompts,
        journal: Journal,
        traced: bool = False,
        layers: Sequence[int] = (),
        sampling: Sampling = GREEDY,
    ) -> None:
        """A traced answer also gets the hidden states of these `layers`."""
        self.method, self.task, self.prompts, self.journal = method, task, prompts, journal
        self.client, self.sampling = prompts.client, sampling
        self.traced = traced and not method.endorse  # which writes no single answer to trace
        self.layers = [str(layer) for layer in layers if self.traced]
        self._unmarked = _Request(method.xargs, method.identity(self.client))

    def scoring(
        self, prompt: str, question: str, choices: Sequence[str], passage: str = ""
    ) -> ItemJob:
        context, endings = self.prompts.encode_choices(prompt, choices)
        if self.method.endorse:
            return ItemJob(lambda: self._score_endorsed(prompt, question, choices), [])
        request = self._request(prompt, passage, context)
        known = [entry["tokens"] for entry in self.journal[key_of(request.identity, context)]]
        done = all(ending in known for ending in endings)
        return ItemJob(lambda: self._score(request, context, endings), [] if done else context)

    def answering(self, prompt: str, question: str, passage: str = "", draw: int = 0) -> ItemJob:
        context = self.prompts.encode(prompt, self.task.max_tokens)
        request = self._request(prompt, passage, context)
        key = key_of(request.identity, context, self.task.max_tokens, self.task.stop, self.traced)
        if sampled := self.sampling.fields(context, draw):
            key = key_of(key, sampled)

        def ask(server_stops: bool = True) -> Json:
            if self.method.endorse:
                return self._endorse(prompt, question)
            return self._generate(request.xargs, context, server_stops, sampled)

        def run() -> Reply:
            entry = self._once(key, ask)
            seconds = entry["seconds"]
            if stops.may_have_stopped_early(entry["text"], self.task.stop):
                entry = self._once(key_of(key, "again"), lambda: ask(server_stops=False))
                seconds += entry["seconds"]
            text, confidence = entry["text"], entry["confidence"]
            layers = self.layers if entry["trace"] else []
            means = {int(layer): unpack_state(entry["hidden_means"][layer]) for layer in layers}
            return Reply(text, confidence, seconds, entry["trace"], entry.get("cut"), means)

        return ItemJob(run, [] if self._stored(key) else context)

    def _stored(self, key: str) -> Json | None:
        """A reply without the hidden states that are wanted still serves runs that want none."""
        for entry in self.journal[key]:
            if not entry.get("trace") or entry.get("hidden_means", {}).keys() >= {*self.layers}:
                return entry
        return None

    def _request(self, prompt: str, passage: str, context: Tokens) -> _Request:
        if not self.method.needs_passage:
            return self._unmarked
        if marking := self.prompts.marking(prompt, passage, context):
            return _Request(self.method.xargs | marking, (self._unmarked.identity, marking))
        return _Request(PLAIN.xargs, PLAIN.identity(self.client))  # as a server's default would

    def _once(self, key: str, ask: Callable[[], Json]) -> Json:
        return self._stored(key) or self.journal.add(key, **ask())

    def _score(self, request: _Request, context: Tokens, endings: list[Tokens]) -> list[Score]:
        """One choice after another. A token's score depends only on what precedes it, so a choice
        is scored from where it parts from the closest one scored before."""
        key, scores = key_of(request.identity, context), []
        for ending in endings:
            entry = max(
                [{"tokens": [], "logprobs": [], "seconds": 0.0}, *self.journal[key]],
                key=lambda e: (shared_length([e["tokens"], ending]), e["tokens"] == ending),
            )
            if entry["tokens"] != ending:
                logprobs = entry["logprobs"][: shared_length([entry["tokens"], ending])]
                if len(logprobs) < len(ending):
                    start = len(context) + len(logprobs)
                    logprobs += token_logprobs(self.client, request.xargs, context + ending, start)
                entry = self.journal.add(key, tokens=ending, logprobs=logprobs)
            scores.append(Score(entry["logprobs"], entry["seconds"]))
        return scores

    def _generate(self, xargs: Json, context: Tokens, server_stops: bool, sampled: Json) -> Json:
        request = {
            "prompt": context,
            "max_tokens": self.task.max_tokens,
            "stop": list(self.task.stop) if server_stops else [],
            "temperature": 0,
            "repetition_penalty": 1,  # else a checkpoint's generation config would set it
            "vllm_xargs": xargs,
            **sampled,
        }
        if self.traced:
            choice = self.client.explain(**request)["choices"][0]
            tokens, logprobs = ([s[key] for s in choice["trace"]] for key in ("token", "logprob"))
        else:
            choice = self.client.complete(**request, logprobs=0)["choices"][0]
            tokens, logprobs = choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]
        text, length = choice["text"], len(tokens)
        if not server_stops:
            text = stops.first_answer(text, self.task.stop)
            length = stops.answer_length(tokens, self.task.stop)
        confidence = fmean(logprobs[:length]) if logprobs else LOWEST_LOGPROB
        trace, cut = choice.get("trace", [])[:length], stops.is_cut(choice, self.task.stop)
        reply = {"text": text, "confidence": confidence, "trace": trace, "cut": cut}
        if self.layers and trace:
            if length < len(tokens):  # the server's means cover what followed the answer too
                choice = self.client.explain(**request | {"max_tokens": length})["choices"][0]
            reply["hidden_means"] = {n: pack_state(choice["hidden_means"][n]) for n in self.layers}
        return reply

    def _endorser(self) -> Endorser:
        assert self.method.endorse
        return Endorser(self.prompts, self.method.endorse, self.task.max_tokens, self.task.stop)

    def _endorse(self, prompt: str, question: str) -> Json:
        endorser = self._endorser()
        text, candidates = endorser.answer(prompt, question)
        confidence = max(candidate.support for candidate in candidates)
        return {"text": text, "confidence": confidence, "trace": [], "cut": text in endorser.cut}

    def _score_endorsed(self, prompt: str, question: str, choices: Sequence[str]) -> list[Score]:
        """The choices' plain scores once the supported facts are in the prompt: `regenerate`, with
        the same scorer as every other method."""
        endorser = self._endorser()

        def ask() -> Json:
            candidates = endorser.candidates(prompt.rstrip(), question.rstrip())
            return {"facts": supported_facts(candidates, endorser.options.threshold)}

        context = self.prompts.encode(prompt, self.task.max_tokens)
        key = key_of(self._unmarked.identity, context, self.task.max_tokens, "facts")
        entry = self._once(key, ask)
        informed = with_facts(prompt, question, entry["facts"])
        first, *rest = self._score(self._unmarked, *self.prompts.encode_choices(informed, choices))
        return [Score(first.logprobs, first.seconds + entry["seconds"]), *rest]
