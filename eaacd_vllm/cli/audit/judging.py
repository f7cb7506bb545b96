"""Judges each logged reply, here or on a server. Every result goes through the journal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from eaacd_vllm.cli.audit.logs import Logged
from eaacd_vllm.cli.common.client import Client, Json, Origin, ServerError
from eaacd_vllm.cli.common.journal import Journal, digest, key_of
from eaacd_vllm.cli.common.progress import resumable_map
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, claims_of
from eaacd_vllm.observers.grounding.entries import entry_of
from eaacd_vllm.observers.grounding.sentences import split
from eaacd_vllm.observers.grounding.sources import Source, gather
from eaacd_vllm.options import parse_options

_ROLES = ("system", "developer", "user", "assistant", "tool")  # those that a request may have
_OWN_FAULT = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)  # of one reply alone


@dataclass(frozen=True, slots=True)
class Request:
    """A logged reply as a request to judge it."""

    logged: Logged
    options: Json  # which say what its sources are

    @property
    def messages(self) -> list[Json]:
        return [each for each in self.logged.earlier if each["role"] in _ROLES]

    @property
    def documents(self) -> list[Json]:
        return [{"text": text} for text in self.logged.documents]

    def sources(self) -> list[Source]:
        return gather(self.messages, parse_options(self.options), self.documents)


@dataclass(frozen=True, slots=True)
class Judged:
    request: Request
    sentences: list[Json] = field(default_factory=list)  # as a server gives them
    fault: str = ""  # why it was not judged

    @property
    def logged(self) -> Logged:
        return self.request.logged

    @property
    def score(self) -> float:
        """That of its worst sentence."""
        return max((each["unsupported"] or 0.0 for each in self.sentences), default=0.0)


class LocalJudge:
    threads = 1  # PyTorch spreads each reply over the cores
    origin = Origin(None, None)  # the CPU chooses the dtype, and a folder may move to another

    def __init__(self, path: Path | None) -> None:
        self._file = CheckerFile.load(path)
        self.model, self.threshold = self._file.model, self._file.threshold
        self.digest = digest(version("eaacd-vllm") + self._file.model_dump_json())
        self.config: Json = {"grounding_checker": str(path.resolve())} if path else {}

    @cached_property
    def _checker(self) -> Checker:
        """It is slow to load, and a run that only brings marks never needs it."""
        return Checker(self._file)

    def sentences(self, request: Request, sources: Sequence[Source]) -> list[Json]:
        reply, question = request.logged.reply, request.logged.question
        found, texts = split(reply), [source.text for source in sources]
        claims = dict(claims_of(reply, found, question))
        judged = self._checker.judge([(texts, claim) for claim in claims.values()])
        verdicts = dict(zip(claims, judged, strict=True))
        return [
            {"index": index, "start": each.start, "end": each.end}
            | entry_of(verdicts.get(each), sources, self.threshold)
            for index, each in enumerate(found)
        ]


class ServerJudge:
    def __init__(self, client: Client, threads: int) -> None:
        if (served := client.info.observers.get("grounding")) is None:
            raise UserError(
                f"The server at {client.url} has no checker. Leave out --url, or add "
                '"grounding": "off" to its --decoding-config.'
            )
        self._client, self.threads, info = client, threads, client.info
        self.origin = Origin(info.dtype, None, info.fingerprint)
        self.model = served["checker"]
        self.threshold, self.digest = served["threshold"], served["digest"]
        files = {"grounding_checker": served["checker_file"], "grounding_model": served["file"]}
        config = files | info.defaults
        keys = ("grounding_checker", "grounding_model", "passage_tag", "grounding_roles")
        self.config: Json = {key: config[key] for key in keys if config.get(key)}

    def sentences(self, request: Request, sources: Sequence[Source]) -> list[Json]:
        messages = [*request.messages, {"role": "assistant", "content": request.logged.reply}]
        return self._client.ground(
            messages=messages,
            documents=request.documents or None,
            vllm_xargs=request.options | {"grounding": "report"},
        )


Judge = LocalJudge | ServerJudge


def requests_for(replies: Sequence[Logged], defaults: Json, flags: Json) -> list[Request]:
    """A flag goes before a request's own way to mark passages, and that before a server's."""

    def options(logged: Logged) -> Json:
        own = {} if "passage_tag" in flags else dict(logged.marking)
        keys = ("grounding_roles",) if own else ("grounding_roles", "passage_tag")
        return {key: defaults[key] for key in keys if key in defaults} | own | flags

    return [Request(logged, options(logged)) for logged in replies]


def judge_all(judge: Judge, journal: Journal, requests: Sequence[Request]) -> list[Judged]:
    def judged(request: Request) -> Judged:
        if request.logged.fault:
            return Judged(request, fault=request.logged.fault)
        key = key_of("ground", judge.digest, judge.threshold, request.logged.key, request.options)
        if not journal[key]:
            try:
                sources = request.sources()
            except UserError as error:  # it is past a limit, or its own options are wrong
                return Judged(request, fault=str(error).rstrip("."))
            try:
                journal.add(key, sentences=judge.sentences(request, sources))
            except ServerError as error:
                if error.status not in _OWN_FAULT:
                    raise
                _, _, cause = str(error).partition(" ")  # its address may hold a password
                return Judged(request, fault=f"the server {cause.rstrip('.')}")
        return Judged(request, journal[key][0]["sentences"])

    return resumable_map(judged, requests, judge.threads, "replies")
