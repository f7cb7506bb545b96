"""Has the server judge each logged reply. Every result goes through the journal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import requests

from eaacd_vllm.cli.audit.logs import Logged
from eaacd_vllm.cli.common.client import Client, Json, ServerError
from eaacd_vllm.cli.common.journal import Journal, key_of
from eaacd_vllm.cli.common.progress import resumable_map

TOO_LONG, NO_PASSAGE = "it is too long for the server", "it has no passage"


@dataclass(frozen=True, slots=True)
class Judged:
    logged: Logged
    sentences: list[Json] = field(default_factory=list)
    fault: str = ""  # why it was not judged

    @property
    def score(self) -> float:
        """That of its worst sentence."""
        return max((sentence["unsupported"] for sentence in self.sentences), default=0.0)


def judge_all(
    client: Client, journal: Journal, log: Sequence[Logged], concurrency: int
) -> list[Judged]:
    info = client.info
    server = info.observers["grounding"]["digest"], info.defaults.get("passage_tag")

    def judge(logged: Logged) -> Judged:
        if logged.fault:
            return Judged(logged, fault=logged.fault)
        body = logged.body()
        body["vllm_xargs"] = body["vllm_xargs"] | {"grounding_threshold": 1}  # so that all cite
        key = key_of("ground", server, logged.key, body["vllm_xargs"])
        if not journal[key]:
            try:
                journal.add(key, sentences=client.ground(**body))
            except ServerError as error:
                if error.status != requests.codes.bad_request:
                    raise
                return Judged(logged, fault=_fault(error))
        return Judged(logged, journal[key][0]["sentences"])

    return resumable_map(judge, log, concurrency, "replies")


def _fault(error: ServerError) -> str:
    if error.is_too_long:
        return TOO_LONG
    cause = str(error).partition(" answered 400: ")[2]
    return NO_PASSAGE if "needs a passage" in cause else f"the server refused it: {cause}"
