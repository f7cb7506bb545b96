"""The host's half of a step: which rows get which method. Nothing here touches the device."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.engine.stock import InputBatch
from eaacd_vllm.methods.base import Method, Skip
from eaacd_vllm.observers.base import Observer
from eaacd_vllm.options import Options


class Call(NamedTuple):
    """Rows with equal calls run together."""

    method: str
    variant: Hashable
    shadow: str
    adapter: int = 0  # vLLM's number of a LoRA adapter; 0 is the base model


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
    observers: tuple[str, ...] = ()  # those that take numbers from its rows
    scored: range = range(0)  # the prompt positions whose next token is contrasted
    slot: int = 0  # where vLLM keeps its state
    contrasts: bool = True  # false if it is only observed
    temperature: float = 0.0
    unflattened: bool = False  # see `Method.unflattens`
    read_back: range = range(0)  # the prompt positions that are observed, if no sampled row is

    @classmethod
    def of(
        cls,
        method: Method,
        options: Options,
        observers: Sequence[Observer] = (),
        *,
        scored_len: int = 0,
        reads_one_token: bool = False,
        slot: int = 0,
        temperature: float = 0.0,
        read_back: range = range(0),
        adapter: int = 0,
    ) -> "Request":
        """`scored_len` is the prompt's length if its log-probabilities are wanted.
        `reads_one_token` says that vLLM takes nothing from its logits but the token that wins."""
        declared = options.declaration
        generating = method.when_sampling(options) if temperature else options
        contrasts = bool(options.decoding != PLAIN or options.cutoff)
        may_skip = not any(observer.needs_contrast for observer in observers)
        certain, below, weight = method.skip(generating) if may_skip else Skip()
        certain = certain and reads_one_token and (method.skips_samples or not temperature)
        return cls(
            options,
            Call(options.decoding, method.variant(options), declared.shadow_of(options), adapter),
            bits(method.settings(generating)),
            bits(method.settings(options)),
            bits(method.padding(options)),
            declared.rank_of(options),
            Skip(certain, 0.0 if options.cutoff else below, weight),
            tuple(observer.name for observer in observers if observer.has_numbers(options)),
            range(max(0, options.score_from - 1), scored_len - 1 if contrasts else 0),
            slot,
            contrasts,
            temperature,
            method.unflattens(generating),
            read_back,
        )

    @cached_property
    def cutoff(self) -> float:
        return self.options.cutoff

    @cached_property
    def skip_settings(self) -> tuple[int, ...]:
        """What the skip's kernel needs, as a table holds it."""
        return bits([*self.skip, self.temperature, self.unflattened])

    @cached_property
    def skips_by_noise(self) -> bool:
        return self.skip.certain and self.temperature > 0


def bits(numbers: Sequence[float]) -> tuple[int, ...]:
    """Their float32 forms as int32, so that one table holds both indices and settings."""
    return tuple(np.array(numbers, np.float32).view(np.int32).tolist())


class PlannedRow(NamedTuple):
    request: Request
    token: int  # among the batch's tokens
    sequence: int  # among its requests
    position: int  # at least its position; the device has the exact one
    scored: bool = False
    logits_row: int = 0  # if it is sampled: among the rows of the step's logits
    nth: int = 0  # and among those of its request

    @property
    def settings(self) -> tuple[int, ...]:
        return self.request.prompt_settings if self.scored else self.request.settings

    @property
    def place(self) -> tuple[int, int]:
        return self.token, self.sequence


class Segment(NamedTuple):
    """One request's tokens in the batch."""

    request: Request
    sequence: int
    first_token: int
    positions: range
    logits_rows: range  # of its last tokens; empty until the last chunk of its prefill

    def among(self, wanted: range) -> range:
        """Those of the `wanted` positions that this step runs."""
        return range(max(wanted.start, self.positions.start), min(wanted.stop, self.positions.stop))

    def row(self, position: int, scored: bool = False) -> PlannedRow:
        token = self.first_token + position - self.positions.start
        return PlannedRow(self.request, token, self.sequence, position, scored)


def segments(input_batch: InputBatch, requests: dict[str, Request]) -> list[Segment]:
    """vLLM reorders its batch at every step, so requests are found by id."""
    columns = (
        input_batch.query_start_loc_np,
        input_batch.num_computed_tokens_np,
        input_batch.num_scheduled_tokens,
        input_batch.prefill_len_np,
    )
    edges = input_batch.cu_num_logits_np.tolist()
    found = []
    for index, (name, first, done, new, prefill) in enumerate(
        zip(input_batch.req_ids, *(column.tolist() for column in columns), strict=False)
    ):
        if name in requests:
            sampled = range(edges[index], edges[index + 1]) if done + new >= prefill else range(0)
            found.append(Segment(requests[name], index, first, range(done, done + new), sampled))
    return found


def sampled_rows(batch: Iterable[Segment]) -> list[PlannedRow]:
    rows = []
    for request, sequence, first_token, positions, logits_rows in batch:
        if not request.read_back:
            first = len(positions) - len(logits_rows)  # the last tokens are the sampled ones
            for nth, logits_row in enumerate(logits_rows):
                token, position = first_token + first + nth, positions[first + nth]
                rows.append(PlannedRow(request, token, sequence, position, False, logits_row, nth))
    return rows


def scored_rows(batch: Iterable[Segment]) -> list[PlannedRow]:
    rows: list[PlannedRow] = []
    for segment in (segment for segment in batch if segment.request.scored):
        rows += (
            segment.row(position, scored=True) for position in segment.among(segment.request.scored)
        )
    return rows


def calls(rows: Iterable[PlannedRow], max_rows: int) -> Iterator[list[PlannedRow]]:
    """Split rows into lists that can each run as one call.

    A request's drafts stay together, since each one's penalties depend on those before it.
    """
    by_call = defaultdict(list)
    for row in rows:
        by_call[row.request.call].append(row)
    for alike in by_call.values():
        start = 0
        while start < len(alike):
            end = start + max_rows
            if end < len(alike) and alike[end].nth < max_rows:
                end -= alike[end].nth
            yield alike[start:end]
            start = end
