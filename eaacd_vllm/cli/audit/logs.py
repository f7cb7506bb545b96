"""A bot's log as the replies to judge, each with what the bot had before it."""

import codecs
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from eaacd_vllm.cli.audit import traces
from eaacd_vllm.cli.audit.exchanges import Exchange, exchange_in, rows_within
from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.files import read_text
from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables import columns, formats, layouts, wire
from eaacd_vllm.cli.tables.columns import Columns
from eaacd_vllm.cli.tables.rows import NoHeader, Record, is_blank, json_row, parse_rows
from eaacd_vllm.cli.tables.template import column_name
from eaacd_vllm.observers.grounding.sources import question_of

SYNONYMS = {
    "question": columns.SYNONYMS["question"],
    "reply": (
        *("reply", "bot_reply", "response", "bot_response", "actual_output", "completion"),
        *("generation", "answer", "output"),
    ),
    # Beside what was retrieved, a plain `context` is what should have been.
    "passage": sorted(columns.SYNONYMS["passage"], key=lambda name: "retriev" not in name),
    "id": (*columns.SYNONYMS["id"], "custom_id", "request_id", "conversation_id", "chat_id"),
}
CUT = "the log holds only a part of its text"
UNKNOWN_FORMAT = "it is logged in a format that this command does not read"

# What loggers leave in place of text, and messages as JSON that no longer parses.
_CUT_MARK = re.compile(r"litellm_truncated|redacted-by-litellm|\.\.\. ?[\[(]truncated[\])]")
_MESSAGES = re.compile(r"""\s*[\[{].{0,300}?["'](role|choices)["']\s*:""")
_ERROR = re.compile(
    r"\s*(Error code: \d{3}|Traceback \(most recent|[\w.]+(Error|Exception): "
    r"|(\d{3} )?(Internal Server Error|Bad Gateway|Request timed out|Connection error)\W*\Z)"
)
# Some chat templates write the opening tag themselves, so a reply may have only the closing one.
_REASONING = re.compile(r"\A(\s*<think(ing)?>.*?(</think(ing)?>|\Z)|((?!<think).)*?</think>)", re.S)


@dataclass(frozen=True, slots=True)
class Logged:
    """One reply."""

    id: str
    where: str
    key: str  # a digest of the documents and of the chat up to and including it
    reply: str
    chat: Sequence[Json] = ()  # which the replies of one row share
    turn: int = 0  # its place in that
    documents: Sequence[str] = ()
    marking: Mapping[str, object] = field(default_factory=dict)  # the request's own passage options
    fault: str = ""  # why it cannot be judged

    @property
    def earlier(self) -> Sequence[Json]:
        return self.chat[: self.turn]

    @property
    def question(self) -> str:
        return question_of(self.earlier)


@dataclass
class Log:
    replies: list[Logged] = field(default_factory=list)
    silent: list[Record] = field(default_factory=list)  # the rows with no reply


@dataclass(frozen=True)
class LogReader:
    named: Mapping[str, str]  # columns, by role
    system: str | None  # for the rows that have no system prompt
    encoding: str | None
    warn: Warn
    _chats: dict[str, list[Json]] = field(default_factory=dict)  # by their response's id

    def read(self, paths: Sequence[Path]) -> Log:
        found = Columns(self.named, SYNONYMS, required=("question", "reply"))
        nested = [*map(column_name, self.named.values())]
        rows = _joined([row for path in paths for row in self._rows(path, found)])
        pairs = [pair for row in rows for pair in _exchanges(row)]
        has_chats = any(exchange.chat for _, exchange in pairs)
        rows = [row if x.chat and not nested else layouts.unnested(row, nested) for row, x in pairs]
        found = found.preferring_filled(rows)
        if self.named or not has_chats:
            replace(found, required=() if has_chats else found.required).check(rows, self.warn)
        by_row = []
        for number, (row, (_, exchange)) in enumerate(zip(rows, pairs, strict=True), 1):
            roles = found.of(row)
            cells = (wire.decoded(row.cells.get(roles.get(x, ""))) for x in ("question", "reply"))
            # Beside the calls to a model, an export may have those to a retriever or a tool.
            is_other = has_chats and not (exchange.chat or exchange.response)
            is_other = is_other and not all(isinstance(cell, str) for cell in cells)
            by_row.append([] if is_other else [*self._replies(row, exchange, roles, number)])
        for role in {turn["role"] for _, x in pairs for turn in x.chat} - wire.KNOWN_ROLES:
            self.warn(f"Messages of the role {role[:40]!r} are neither sources nor replies.")
        silent = [row for row, replies in zip(rows, by_row, strict=True) if not replies]
        last = {at: replies[-1].reply for at, replies in enumerate(by_row) if replies}
        for at in traces.repeating([exchange for _, exchange in pairs], last):
            by_row[at] = []
        return Log(_each_once(by_row), silent)

    def _rows(self, path: Path, found: Columns) -> list[Record]:
        keys = (*found.names("question"), "messages", "request", "request_body", "body", "inputs")
        try:
            if not formats.is_text(path):
                return formats.read_rows(path, keys)
            text = read_text(path, self.encoding, errors="eaacd-unfinished")
            whole, _, last = text.rpartition("\n")
            if last.startswith("{") and whole.endswith("}") and wire.decoded(last) is last:
                self.warn(f"The last line of {path} is only half written, so it is left out.")
                text = whole
            return parse_rows(text, str(path), keys)
        except NoHeader as error:
            raise found.refusal(str(error), error.headers) from None

    def _replies(
        self, row: Record, exchange: Exchange, roles: dict[str, str], number: int
    ) -> Iterator[Logged]:
        chat, turns, fault = self._chat(row, exchange, roles)
        self._chats[exchange.response_id] = chat
        documents = row.paragraphs(roles.get("passage", ""))
        if not documents:
            documents = Record(row.where, exchange.request).paragraphs("documents")
        elif roles["passage"] != "documents":
            turns = turns[-1:]  # what was retrieved for the earlier ones is not in the row
        own = wire.decoded(exchange.request.get("vllm_xargs"))
        own = own if isinstance(own, dict) else {}
        marking = {key: own[key] for key in ("passage", "passage_tag") if own.get(key)}
        name = row.prose(roles.get("id", "")) or str(number)
        so_far = hashlib.sha256(json.dumps({"documents": documents} if documents else {}).encode())
        fault = fault or (CUT if any(map(_seems_cut, documents)) else "")
        for turn, message in enumerate(chat):
            role, text = message["role"], message["content"]
            so_far.update(json.dumps([role, text]).encode() if role != wire.ATTACHMENT else b"")
            if not fault and _seems_cut(text) and wire.decoded(text) is text:
                fault = CUT
            if turn in turns and (reply := _REASONING.sub("", text).strip()):
                label = name if len(turns) == 1 else f"{name}, reply {turns.index(turn) + 1}"
                key = digest(so_far.hexdigest())
                reply = reply.encode(errors="replace").decode()
                yield Logged(label, row.where, key, reply, chat, turn, documents, marking, fault)

    def _chat(
        self, row: Record, exchange: Exchange, roles: dict[str, str]
    ) -> tuple[list[Json], list[int], str]:
        """The row's whole chat, which turns of it are replies, and why they cannot be judged."""
        chat, fault, asking = exchange.chat, "", roles.get("question", "")
        if not chat and isinstance(cell := row.cells.get(asking), dict):
            if not exchange.response:
                row.refuse(
                    f"{asking!r} holds no chat, but the fields {', '.join(cell):.200}. Name the "
                    f"right ones as in --column question={asking}.FIELD"
                )
            chat, fault = [{"role": "user", "content": wire.text_in(cell)}], UNKNOWN_FORMAT
        elif not chat or (asking and "history" in exchange.path and chat[-1]["role"] != "user"):
            chat = [*chat, {"role": "user", "content": row.prose(asking)}]
        if earlier := exchange.request.get("previous_response_id"):
            fault = fault if str(earlier) in self._chats else CUT
            chat = [x for x in self._chats.get(str(earlier), ()) if x["role"] != "system"] + chat
        if self.system and not any(each["role"] in ("system", "developer") for each in chat):
            chat = [{"role": "system", "content": self.system}, *chat]

        response, column = exchange.response, roles.get("reply", "")
        cell = row.cells.get(column)
        if "reply" in self.named:
            response = exchange_in({"response": cell}).response
        elif not response:
            # A chat may be only the request. The signs are its name, and a field for a response.
            signs = re.search("request|input|body", exchange.path), exchange.has_place or column
            if not any(signs) or (_spoken(chat[-1:]) and not all(signs)):
                return chat, _spoken(chat), fault
        if response is None:
            text = exchange.other if isinstance(cell, dict) or not column else row.prose(column)
            if not isinstance(text := text or cell or "", str):
                text, fault = wire.text_in(text), UNKNOWN_FORMAT
            is_reply = text and not _ERROR.match(text) and text not in ("{}", "null")
            response = [{"role": "assistant", "content": text}] if is_reply else []
        # An agent's output may repeat its input, and speak between its calls to tools.
        asked = [turn for turn, each in enumerate(response) if each["role"] == "user"]
        new = response[asked[-1] + 1 :] if asked else response
        said = "\n\n".join(new[turn]["content"] for turn in _spoken(new))
        chat = [*chat, *(each for each in new if each["role"] != "assistant")]
        return [*chat, {"role": "assistant", "content": said}], [len(chat)], fault


def _seems_cut(text: str) -> bool:
    return bool(_CUT_MARK.search(text) or _MESSAGES.match(text))


def _spoken(chat: list[Json]) -> list[int]:
    return [n for n, x in enumerate(chat) if x["role"] == "assistant" and x["content"].strip()]


def _exchanges(row: Record) -> list[tuple[Record, Exchange]]:
    if (exchange := exchange_in(row.cells)).chat:
        return [(row, exchange)]
    within = enumerate(rows_within(row.cells), 1)
    rows = (json_row(f"{row.where}, entry {n}", each) for n, each in within)
    inner = [(each, exchange_in(each.cells)) for each in rows]
    return inner if any(each.chat for _, each in inner) else [(row, exchange)]


def _joined(rows: list[Record]) -> list[Record]:
    """A batch has its requests in one file and its responses in another, under a `custom_id`."""
    joined: list[Record] = []
    waiting: dict[str, int] = {}
    for row in rows:
        name, halves = row.cells.get("custom_id"), row.cells.keys() & {"body", "response"}
        if not is_blank(name) and len(halves) == 1:
            at = waiting.pop(str(name), None)
            if at is not None and not halves & joined[at].cells.keys():
                joined[at] = replace(joined[at], cells=joined[at].cells | row.cells | {"id": name})
                continue
            waiting[str(name)] = len(joined)
        joined.append(row)
    return joined


def _each_once(by_row: list[list[Logged]]) -> list[Logged]:
    """A log with a row for each turn repeats the earlier turns, in whatever order it is sorted."""
    seen = Counter(replies[-1].key for replies in by_row if replies)
    found = []
    for *earlier, last in filter(None, by_row):
        found += [*(each for each in earlier if not seen[each.key]), last]
        seen.update(each.key for each in earlier)
    return found


def _skip_unfinished(error: UnicodeError) -> tuple[str, int]:
    """A log that is being written may end in the middle of a character."""
    if isinstance(error, UnicodeDecodeError) and error.reason == "unexpected end of data":
        return "", error.end
    raise error


codecs.register_error("eaacd-unfinished", _skip_unfinished)
