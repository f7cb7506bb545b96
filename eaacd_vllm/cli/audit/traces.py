"""An export of traces holds a reply in the call to the model, and again in the spans above it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from eaacd_vllm.cli.audit.exchanges import Exchange, Span

_ROOT = ""  # names a trace's root, which is above every span even if those between are missing


def repeating(exchanges: Sequence[Exchange], replies: Mapping[int, str]) -> Iterator[int]:
    """The places of the rows whose reply is not their own. The call to the model keeps it, since
    only that span has all of the sources. `replies` has each row's last one, by its place."""
    parents = {(x.span.trace, x.span.id): x.span.parent for x in exchanges if x.span.parent}
    said_below: dict[tuple[str, str], set[str]] = defaultdict(set)  # by a span's trace and id
    answered = set()
    for at, reply in replies.items():
        if (span := exchanges[at].span).trace and exchanges[at].chat:
            answered.add(span.trace)
            for above in _above(span, parents):
                said_below[span.trace, above].add(reply)
    for at, reply in replies.items():
        span, is_call = exchanges[at].span, exchanges[at].chat or exchanges[at].response
        if (trace := span.trace or span.id) in answered:  # a trace may have a row of its own
            names = [span.id] if span.parent else [span.id, _ROOT]
            below = (text for name in names for text in said_below[trace, name])
            # An agent's reply also has what the model said between its calls to tools.
            if not is_call or any(f"\n\n{reply}".endswith(f"\n\n{text}") for text in below):
                yield at


def _above(span: Span, parents: Mapping[tuple[str, str], str]) -> set[str]:
    found, name = {span.trace}, span.parent
    while name and name not in found:
        found.add(name)
        name = parents.get((span.trace, name), "")
    return (found | {_ROOT} if span.parent else found) - {span.id}
