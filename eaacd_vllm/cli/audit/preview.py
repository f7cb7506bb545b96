"""Shows how the log was read, before the long work starts, and refuses one that was misread."""

import re
from collections.abc import Sequence

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.judging import Request
from eaacd_vllm.cli.audit.logs import Log
from eaacd_vllm.cli.common.terminal import Warn, printable
from eaacd_vllm.errors import UserError

_CLOSING_TAG = re.compile(r"</([\w-]{1,64})>")
_MOST_SOURCES = 4  # that are shown


def show(log: Log, requests: Sequence[Request], warn: Warn) -> int:
    """Returns how many replies have no source."""
    if not requests:
        row = log.silent[0]
        raise UserError(
            f"No row has a reply with text. {row.where} has the fields "
            f"{_short(', '.join(row.headers), 400)}. --column reply=FIELD names the reply, as in "
            "reply=result.text. For a batch, give the file of requests and the file of responses."
        )
    if log.silent:
        warn(
            f"{len(log.silent):,} rows hold no reply with text, as after an error or a call to a "
            f"tool. The first is {log.silent[0].where}."
        )
    has_source = [*map(_has_source, requests)]
    example = requests[has_source.index(True) if any(has_source) else 0]
    given = views.given(example)
    print(printable(f"Read {len(requests):,} replies. This is {example.logged.where}:"))
    for name, text in given.sources[:_MOST_SOURCES]:
        print(f"  source    {_short(f'{name}: {text}')}")
    if len(given.sources) > _MOST_SOURCES:
        print(f"            and {len(given.sources) - _MOST_SOURCES:,} more")
    print(f"  question  {_short(given.question)}")
    print(f"  reply     {_short(example.logged.reply)}", flush=True)

    tag = None if example.options.get("passage_tag") else _CLOSING_TAG.findall(given.question)
    advice = (
        "If the retrieved text is in the user's turn, give --passage-tag "
        f"{tag[0] if tag else 'NAME'}, or --grounding-roles system,developer,tool,user. If it is "
        "in a field of its own, give --column passage=FIELD."
    )
    if not any(has_source):
        raise UserError(f"No reply has a source, so every claim would be flagged. {advice}")
    if not all(has_source):
        warn(f"{has_source.count(False):,} replies have no source, so their claims are flagged.")
    has_passage = any(not name.startswith(("system", "developer")) for name, _ in given.sources)
    if not has_passage and (tag or len(given.question) > sum(len(x) for _, x in given.sources)):
        warn(f"That reply's only source is its system prompt. {advice}")
    return has_source.count(False)


def _has_source(request: Request) -> bool:
    try:
        return bool(request.sources())
    except UserError:  # it has too many
        return True


def _short(text: str, width: int = 108) -> str:
    line = printable(" ".join(text[: 10 * width].split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"
