"""The host's half of a step: which rows get which method. Nothing here touches the device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eaacd_vllm.engine.graphs import Call
from eaacd_vllm.messages import Admitted
from eaacd_vllm.methods.base import Method
from eaacd_vllm.options import Options


@dataclass(frozen=True)
class Request:
    """A request that needs more than stock vLLM gives it."""

    options: Options
    call: Call
    settings: tuple[int, ...]  # as a table holds them
    shadow: str
    rank: int  # of its weak routing
    trace: tuple[str, str] | None = None
    scored: range = range(0)  # the prompt positions whose next token is contrasted

    @classmethod
    def of(cls, method: Method, admitted: Admitted, scored_len: int = 0) -> "Request":
        """`scored_len` is the prompt's length if its log-probabilities are wanted."""
        options = admitted.options
        settings = np.array(method.settings(options), np.float32).view(np.int32)
        return cls(
            options,
            Call(options.decoding, method.variant(options)),
            tuple(settings.tolist()),
            options.declaration.shadow_of(options),
            options.declaration.rank_of(options),
            admitted.trace,
            range(max(0, options.score_from - 1), scored_len - 1),
        )


class Row(NamedTuple):
    request: Request
    token: int  # among the batch's tokens
    sequence: int  # among its requests
    position: int


class Span(NamedTuple):
    """One request's tokens in the batch."""

    request: Request
    sequence: int
    first_token: int
    positions: range
    samples: bool  # false until the last chunk of its prefill

    def row(self, position: int) -> Row:
        token = self.first_token + position - self.positions.start
        return Row(self.request, token, self.sequence, position)


def spans(input_batch: Any, requests: dict[str, Request]) -> list[Span]:
    """vLLM reorders its batch at every step, so requests are found by id."""
    columns = (
        input_batch.query_start_loc_np,
        input_batch.num_computed_tokens_np,
        input_batch.num_scheduled_tokens,
        input_batch.prefill_len_np,
    )
    return [
        Span(requests[id_], index, first, range(done, done + new), done + new >= prefill)
        for index, (id_, first, done, new, prefill) in enumerate(
            zip(input_batch.req_ids, *(column.tolist() for column in columns), strict=False)
        )
        if id_ in requests
    ]


def sampled_rows(batch: Iterable[Span]) -> list[Row]:
    return [span.row(span.positions[-1]) for span in batch if span.samples]


def scored_rows(batch: Iterable[Span]) -> list[Row]:
    rows: list[Row] = []
    for span in batch:
        wanted, present = span.request.scored, span.positions
        rows += map(
            span.row, range(max(wanted.start, present.start), min(wanted.stop, present.stop))
        )
    return rows


def calls(rows: Iterable[Row], max_rows: int) -> Iterator[list[Row]]:
    """Split rows into lists that can each run as one call."""
    by_call = defaultdict(list)
    for row in rows:
        by_call[row.request.call].append(row)
    for alike in by_call.values():
        for start in range(0, len(alike), max_rows):
            yield alike[start : start + max_rows]


def table(rows: Iterable[Row]) -> np.ndarray:
    """The form that `Graphs` takes."""
    lines = [(row.token, row.sequence, row.position, *row.request.settings) for row in rows]
    return np.array(lines, np.int32).T.copy()
