"""An audit's page and sheet."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from eaacd_vllm.cli.audit.judging import Judged
from eaacd_vllm.cli.audit.results import Audit
from eaacd_vllm.cli.common import files, pages
from eaacd_vllm.cli.common.client import Json
from eaacd_vllm.cli.common.terminal import Warn
from eaacd_vllm.cli.tables import sheet
from eaacd_vllm.cli.tables.sheet import Grade

PAGE_VERSION = 1
MOST_LISTED = 300  # on the page, of replies and of those left out; the sheet has them all
MOST_CONTEXT = 8000  # characters on the page
HEADERS = (
    *("id", "to mark", "your mark", "question", "reply", "flagged sentences", "citations"),
    *("score", "weight", "what the bot was given", "not judged because", "where", "key", "version"),
)
# Yes, no, 1 and 0 are refused, since they could mean either.
SPELLINGS: dict[str, Grade] = {
    **dict.fromkeys(("supported", "right", "correct", "ok", "declined"), "right"),
    **dict.fromkeys(("made up", "made-up", "made_up", "unsupported", "wrong"), "made up"),
}


def parts(judged: Judged, threshold: float) -> Iterator[tuple[str, Json | None]]:
    """The whole reply in order: each sentence with its entry, and what stands between them."""
    reply, reached = judged.logged.reply, 0
    for sentence in judged.sentences:
        flagged = sentence["unsupported"] >= threshold
        entry: Json = sentence | {"flagged": flagged} | ({"citations": []} if flagged else {})
        yield reply[reached : sentence["start"]], None
        yield reply[sentence["start"] : sentence["end"]], entry
        reached = sentence["end"]
    yield reply[reached:], None


def render(audit: Audit, left_out: Sequence[Judged]) -> str:
    listed = [row for at, row in enumerate(audit.rows) if at < MOST_LISTED or row.weight]
    return pages.render(
        "audit/page.html",
        audit=audit,
        rows=[(row, list(parts(row.judged, audit.threshold))) for row in listed[: 2 * MOST_LISTED]],
        left_out=left_out[:MOST_LISTED],
        most_context=MOST_CONTEXT,
        page_version=PAGE_VERSION,
    )


def _sheet_rows(audit: Audit, left_out: Sequence[Judged]) -> Iterator[list[object]]:
    for judged, weight, mark in [*audit.rows, *((each, 0, None) for each in left_out)]:
        logged, split = judged.logged, [p for p in parts(judged, audit.threshold) if p[1]]
        flagged = [text for text, entry in split if entry and entry["flagged"]]
        cited = [c["text"] for _, entry in split if entry for c in entry["citations"]]
        texts = logged.question, logged.reply, "\n".join(flagged), "\n".join(dict.fromkeys(cited))
        yield [
            *(sheet.as_text(logged.id), "yes" if weight else "", mark),
            *map(sheet.as_text, texts),
            None if judged.fault else round(judged.score, 4),
            round(float(weight), 2) or None,
            *map(sheet.as_text, (logged.context, judged.fault, logged.where)),
            f"k{logged.key}",  # the letter keeps a spreadsheet from taking it for a number
            sheet.VERSION,
        ]


def save(audit: Audit, left_out: Sequence[Judged], folder: Path, warn: Warn) -> None:
    files.write(folder / "results.json", audit.model_dump_json(indent=1))
    files.write(folder / "report.html", render(audit, left_out))
    sheet.write_rows(HEADERS, _sheet_rows(audit, left_out), folder, warn)
