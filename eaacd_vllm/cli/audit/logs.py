"""A bot's log as the replies to judge: chats, pairs of request and response, or a table."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables import columns, formats, layouts
from eaacd_vllm.cli.tables.columns import Columns
from eaacd_vllm.cli.tables.layouts import is_chat, message_text, with_usual_role
from eaacd_vllm.cli.tables.rows import NoHeader, Record
from eaacd_vllm.cli.tune.grounding.reading import SYSTEM
from eaacd_vllm.options import MARKS

SYNONYMS = {
    "question": columns.SYNONYMS["question"],
    "reply": (
        *("reply", "bot_reply", "response", "bot_response", "actual_output", "completion"),
        *("generation", "answer", "output"),
    ),
    "passage": columns.SYNONYMS["passage"],
    "id": (*columns.SYNONYMS["id"], "custom_id", "request_id", "conversation_id", "chat_id"),
}
_REQUESTS = ("request", "request_body", "body")
_RESPONSES = ("response", "response_body")
_SHAPE_THE_PROMPT = ("tools", "documents", "chat_template_kwargs")


@dataclass(frozen=True, slots=True)
class Logged:
    """One reply, with what the bot had before it."""

    id: str
    where: str
    key: str = ""  # a digest of the chat up to and including it
    chat: Sequence[Json] = ()  # which the replies of one row share
    turn: int = 0  # its place in that
    request: Mapping[str, Any] = field(default_factory=dict)  # other fields, and passages' marks
    fault: str = ""  # why there is nothing to judge

    @property
    def reply(self) -> str:
        return self.chat[self.turn]["content"] if self.chat else ""

    @property
    def question(self) -> str:
        earlier = reversed(self.chat[: self.turn])
        return next((each["content"] for each in earlier if each["role"] == "user"), "")

    @property
    def context(self) -> str:
        """All that the bot was given, which a person needs in order to mark the reply."""
        documents = (json.dumps(x, ensure_ascii=False) for x in self.request.get("documents") or ())
        turns = (f"{each['role']}: {each['content']}" for each in self.chat[: self.turn])
        return "\n\n".join([*documents, *turns])

    def body(self) -> Json:
        """For the route that reads it back. With nothing else marked, tool results are passages."""
        messages, marks = self.chat[: self.turn + 1], self.request.get("vllm_xargs")
        results = [m["content"] for m in messages if m["role"] == "tool" and m["content"].strip()]
        if results and not (marks or self.request.get("documents")):
            marks = {"passage": results}
        return {**self.request, "messages": messages, "vllm_xargs": marks or {}}


@dataclass(frozen=True)
class LogReader:
    named: Mapping[str, str]  # columns, by role
    passage_tag: str | None
    system: str | None  # for a table's rows
    encoding: str | None
    warn: Warn

    def read(self, path: Path) -> list[Logged]:
        found = Columns(self.named, SYNONYMS, required=("question", "reply"))
        keys = (*found.names("question"), "messages", *_REQUESTS)
        try:
            rows = formats.read_rows(path, keys, self.encoding)
        except NoHeader as error:
            raise found.refusal(str(error), error.headers) from None
        nested = [*map(columns.column_name, self.named.values())]
        requests = [_request(row) for row in rows]
        rows = [
            row if request and not nested else layouts.unnested(row, nested)
            for row, request in zip(rows, requests, strict=True)
        ]
        found = found.preferring_filled(rows)
        if not any(requests):
            found.check(rows, self.warn)
        logged: list[Logged] = []
        seen: set[str] = set()
        for number, (row, request) in enumerate(zip(rows, requests, strict=True), 1):
            replies = list(self._replies(row, request, found.of(row), number))
            # A log with a row for each turn repeats the earlier ones.
            logged += [each for each in replies if each is replies[-1] or each.key not in seen]
            seen.update(each.key for each in replies)
        return logged

    def _replies(
        self, row: Record, request: Json | None, roles: dict[str, str], number: int
    ) -> Iterator[Logged]:
        name, passages = row.prose(roles.get("id", "")) or str(number), []
        if not (request and roles.get("passage") == "documents"):
            passages = row.paragraphs(roles.get("passage", ""))
        if request is None:
            asked = [{"role": "system", "content": self.system or SYSTEM}]
            asked.append({"role": "user", "content": row.prose(roles.get("question", ""))})
            request = {"messages": asked}
        chat = [with_usual_role(m) | {"content": message_text(m)} for m in request["messages"]]
        turns = [turn for turn, each in enumerate(chat) if each["role"] == "assistant"]
        if (response := _response(row, roles)) is not None:
            chat, turns = [*chat, {"role": "assistant", "content": response}], [len(chat)]
        if passages:
            chat, turns = _with_passages(chat, passages), turns[-1:]
        if not (turns := [turn for turn in turns if chat[turn]["content"].strip()]):
            yield Logged(name, row.where, fault="it has no reply with text")
            return

        own = request.get("vllm_xargs") if isinstance(request.get("vllm_xargs"), dict) else None
        marks = {key: own[key] for key in MARKS[:2] if key in own} if own else {}
        if passages or self.passage_tag:
            marks = {"passage": passages} if passages else {"passage_tag": self.passage_tag}
        fields = {key: request[key] for key in _SHAPE_THE_PROMPT if request.get(key)}
        so_far = hashlib.sha256(json.dumps(fields, default=str).encode())
        for turn, message in enumerate(chat):
            so_far.update(json.dumps([message["role"], message["content"]], default=str).encode())
            if turn in turns:
                label = name if len(turns) == 1 else f"{name}, reply {turns.index(turn) + 1}"
                key = digest(so_far.hexdigest())
                yield Logged(label, row.where, key, chat, turn, fields | {"vllm_xargs": marks})


def _decoded(value: Any) -> Any:
    """Logs often hold JSON as a string, and a batch file wraps it in a `body`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return value
    return _decoded(value["body"]) if isinstance(value, dict) and "body" in value else value


def _request(row: Record) -> Json | None:
    """The chat request in the row, if it has one."""
    for body in (row.cells, *(_decoded(row.cells.get(name)) for name in _REQUESTS)):
        if isinstance(body, dict) and is_chat(messages := _decoded(body.get("messages"))):
            return body | {"messages": messages}
    return None


def _response(row: Record, roles: dict[str, str]) -> str | None:
    """The text of a reply that the row holds apart from its messages."""
    column = roles.get("reply") or next((name for name in _RESPONSES if name in row.cells), None)
    if column is None or row.cells[column] is None:
        return None
    response = _decoded(row.cells[column])
    if isinstance(response, dict) and isinstance(choices := response.get("choices"), list):
        response = choices[0].get("message") if choices and isinstance(choices[0], dict) else {}
    if isinstance(row.cells[column], dict) or (isinstance(response, dict) and "role" in response):
        return message_text(response) if isinstance(response, dict) else ""
    return row.prose(column)


def _with_passages(chat: list[Json], passages: list[str]) -> list[Json]:
    """Those that the log kept apart go before the last question, where the bot would have them."""
    prompt = "".join(each["content"] for each in chat[:-1])
    missing = "".join(f"<doc>\n{text}\n</doc>\n\n" for text in passages if text not in prompt)
    at = max((turn for turn, each in enumerate(chat) if each["role"] == "user"), default=0)
    return [*chat[:at], chat[at] | {"content": missing + chat[at]["content"]}, *chat[at + 1 :]]
