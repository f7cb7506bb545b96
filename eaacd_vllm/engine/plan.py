"""The host's half of a step: which rows get which method. Nothing here touches the device."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.messages import Admitted
from eaacd_vllm.methods.base import Method, Skip
from eaacd_vllm.options import Options


class Call(NamedTuple):
    """Rows with equal calls run together."""

    method: str
    variant: Hashable
    shadow: str


@dataclass(frozen=True, eq=False)
class Request:
    """A request that needs more than stock vLLM gives it."""

    options: Options
    call: Call
    settings: tuple[int, ...]  # of generated tokens, as a table holds them
    prompt_settings: tuple[int, ...]
    padding: tuple[int, ...]
    rank: int  # of its weak routing
    skip: Skip
    trace: tuple[str, str] | None = None
    scored: range = range(0)  # the prompt positions whose next token is contrasted
    slot: int = 0  # where vLLM keeps its state
    contrasts: bool = True  # false if all it needs is a risk
    wants_risk: bool = False

    @classmethod
    def of(
        cls,
        method: Method,
        admitted: Admitted,
        scored_len: int = 0,
        top_only: bool = False,
        slot: int = 0,
        temperature: float = 0.0,
    ) -> "Request":
        """`scored_len` is the prompt's length if its log-probabilities are wanted. `top_only` says
        that vLLM reads nothing from its logits but their top token."""
        options, declared = admitted.options, admitted.options.declaration
        contrasts = bool(options.decoding != PLAIN or options.cutoff or admitted.trace)
        wants_risk = options.risk != "off"
        certain, below, weight = Skip() if admitted.trace or wants_risk else method.skip(options)
        return cls(
            options,
            Call(options.decoding, method.variant(options), declared.shadow_of(options)),
            bits(method.settings(method.when_sampling(options) if temperature else options)),
            bits(method.settings(options)),
            bits(method.padding(options)),
            declared.rank_of(options),
            Skip(certain and top_only, 0.0 if options.cutoff else below, weight),
            admitted.trace,
            range(max(0, options.score_from - 1), scored_len - 1 if contrasts else 0),
            slot,
            contrasts,
            wants_risk,
        )


def bits(numbers: Sequence[float]) -> tuple[int, ...]:
    """Their float32 forms as int32, so that one table holds both indices and settings."""
    return tuple(np.array(numbers, np.float32).view(np.int32).tolist())


class Row(NamedTuple):
    request: Request
    token: int  # among the batch's tokens
    sequence: int  # among its requests
    position: int
    scored: bool = False

    @property
    def settings(self) -> tuple[int, ...]:
        return self.request.prompt_settings if self.scored else self.request.settings

    @property
    def place(self) -> tuple[int, int, int]:
        return self.token, self.sequence, self.position


class Span(NamedTuple):
    """One request's tokens in the batch."""

    request: Request
    sequence: int
    first_token: int
    positions: range
    samples: bool  # false until the last chunk of its prefill

    def row(self, position: int, scored: bool = False) -> Row:
        token = self.first_token + position - self.positions.start
        return Row(self.request, token, self.sequence, position, scored)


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
        both = range(max(wanted.start, present.start), min(wanted.stop, present.stop))
        rows += (span.row(position, scored=True) for position in both)
    return rows


def calls(rows: Iterable[Row], max_rows: int) -> Iterator[list[Row]]:
    """Split rows into lists that can each run as one call."""
    by_call = defaultdict(list)
    for row in rows:
        by_call[row.request.call].append(row)
    for alike in by_call.values():
        for start in range(0, len(alike), max_rows):
            yield alike[start : start + max_rows]
