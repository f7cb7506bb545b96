"""What a reply's `sentences` says of one sentence, apart from its place."""

from collections.abc import Sequence
from typing import Any

from eaacd_vllm.observers.grounding.checker import Quote, Verdict
from eaacd_vllm.observers.grounding.sources import Source


def entry_of(
    verdict: Verdict | None, sources: Sequence[Source], threshold: float
) -> dict[str, Any]:
    """`verdict` is None for code, which is passed over."""
    entry: dict[str, Any] = {
        "unsupported": None,
        "flagged": False,
        "reason": None,
        "citations": [],
        "conflicts": [],
    }
    if verdict is None:
        return entry | {"code": True}
    entry["unsupported"] = verdict.unsupported
    entry |= {} if verdict.makes_claim else {"claim": False}
    if verdict.unsupported < threshold:
        return entry | {"citations": [_quoted(each, sources) for each in verdict.citations]}
    if not verdict.contradicted:
        return entry | {"flagged": True, "reason": "unsupported"}
    conflicts = [_quoted(each, sources) for each in verdict.conflicts]
    return entry | {"flagged": True, "reason": "contradicted", "conflicts": conflicts}


def _quoted(quote: Quote, sources: Sequence[Source]) -> dict[str, Any]:
    text, name, offset = sources[quote.source]
    place = {"start": offset + quote.start, "end": offset + quote.end}
    return name | place | {"text": text[quote.start : quote.end]}
