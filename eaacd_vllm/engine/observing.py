"""Shows a step's sampled rows to the observers that their requests want."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm.utils import torch_utils

from eaacd_kernels import token_scores
from eaacd_vllm.engine.graphs import upload
from eaacd_vllm.engine.plan import PlannedRow, Request, Segment
from eaacd_vllm.engine.taps import Taps
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers import channel
from eaacd_vllm.observers.base import Observer
from eaacd_vllm.options import Options


class Source(NamedTuple):
    """Tensors that hold some rows, and perhaps others."""

    plain: Tensor
    logits: Tensor
    signals: Mapping[str, Tensor]
    skipped: bool = False  # then `signals` are on the host


class Shown(NamedTuple):
    row: PlannedRow
    place: int  # in its `Source`


class WatchedRows:
    """`observers.base.Watched` on the live engine. It touches the device only when asked."""

    def __init__(self, shown: Sequence[Shown], source: Source, taps: Taps) -> None:
        self._shown, self._source, self._taps = shown, source, taps
        self._places = [place for _, place in shown]
        self.options: Sequence[Options] = [row.request.options for row, _ in shown]
        self.length = max(row.position for row, _ in shown) + 1
        self.skipped = source.skipped

    @cached_property
    def plain(self) -> Tensor:
        return self._ours(self._source.plain)

    @cached_property
    def logits(self) -> Tensor:
        return self._ours(self._source.logits)

    def copy_of_plain(self) -> Tensor:
        return self._source.plain.index_select(0, self._table[0])

    def signal(self, name: str) -> Tensor | None:
        if (signal := self._source.signals.get(name)) is None:
            return None
        return signal[self._places] if self.skipped else self._ours(signal)

    def residual(self, layer: int) -> Tensor:
        if layer not in self._taps.streams:  # start-up runs every observer, so no request fails
            raise UserError(f"An observer does not declare its residual layer {layer}.")
        return self._taps.streams[layer].index_select(0, self._table[1])

    def _ours(self, x: Tensor) -> Tensor:
        if self._places == list(range(len(self._places))):
            return x[: len(self._places)]
        return x.index_select(0, self._table[0])

    @cached_property
    def _table(self) -> Tensor:
        columns = [(place, row.token) for row, place in self._shown]
        return upload(columns, self._source.plain.device)


class PromptRows(NamedTuple):
    """`observers.base.Residuals` of some tokens that stand together in the batch."""

    taps: Taps
    first: int
    size: int

    def residual(self, layer: int) -> Tensor:
        return self.taps.streams[layer].narrow(0, self.first, self.size).clone()


@dataclass
class SampledRows:
    """`observers.base.Sampled`, likewise."""

    rows: Sequence[PlannedRow]
    served: Tensor  # [logits rows, V]
    sampled: Tensor  # [requests, most tokens in a step]
    is_plain: bool

    @cached_property
    def tokens(self) -> Tensor:
        tokens = self.sampled.flatten().index_select(0, self._table[0])
        if self.sampled.shape[1] > 1:  # the place of a rejected draft holds any number
            tokens = tokens.clamp(0, self.served.shape[1] - 1)
        return tokens

    def scores(self, logits: Tensor | None = None) -> Tensor:
        if logits is None:
            return token_scores(self.served, self._table[1], self.tokens)
        return token_scores(logits, self._table[2], self.tokens)

    @cached_property
    def _table(self) -> Tensor:
        width = self.sampled.shape[1]
        columns = [(r.sequence * width + r.nth, r.logits_row, i) for i, r in enumerate(self.rows)]
        return upload(columns, self.served.device)


class Observed(NamedTuple):
    rows: Sequence[PlannedRow]  # which want the same observers
    numbers: list[channel.Columns]  # of each of those


class _Pending(NamedTuple):
    rows: Sequence[PlannedRow]
    kept: dict[str, Any]  # by observer
    is_plain: bool


class Observing:
    def __init__(self, observers: Mapping[str, Observer], taps: Taps) -> None:
        self.observers, self._taps = observers, taps
        self._pending: list[_Pending] = []
        # By chunk and observer. A preempted request comes back as a new one, and starts again.
        self._read: WeakKeyDictionary[Request, list[list[Tensor]]] = WeakKeyDictionary()

    def watch(self, shown: Sequence[Shown], source: Source) -> None:
        """Every row has an observer. Call this before anything overwrites `source`."""
        by_observers = defaultdict(list)
        for one in shown:
            by_observers[one.row.request.observers].append(one)
        for names, alike in by_observers.items():
            watched = WatchedRows(alike, source, self._taps)
            kept = {name: self.observers[name].watch(watched) for name in names}
            rows = [one.row for one in alike]
            self._pending.append(_Pending(rows, kept, source.logits is source.plain))

    def read_back(self, segment: Segment) -> list[Observed]:
        """Observes this chunk of a given message. Its numbers leave with the prompt's last one."""
        request = segment.request
        if positions := segment.among(request.read_back):
            rows: Any = PromptRows(self._taps, segment.row(positions[0]).token, len(positions))
            numbers = [self.observers[name].watch(rows) for name in request.observers]
            self._read.setdefault(request, []).append(numbers)
        if not (segment.logits_rows and (chunks := self._read.pop(request, None))):
            return []
        whole = [torch.cat(parts) for parts in zip(*chunks, strict=True)]
        return [Observed([segment.row(segment.positions[0])] * len(whole[0]), [[x] for x in whole])]

    def finish(self, served: Tensor, sampled: Tensor, banned: bool) -> list[Observed]:
        """`banned` says that vLLM has since banned tokens in `served`."""
        pending, self._pending = self._pending, []
        observed = []
        for rows, kept, is_plain in pending:
            after = SampledRows(rows, served, sampled, is_plain and not banned)
            numbers = (self.observers[name].numbers(kept[name], after) for name in kept)
            observed.append(Observed(rows, [[x] if torch.is_tensor(x) else x for x in numbers]))
        return _with_whole_requests(observed, served.device) if sampled.shape[1] > 1 else observed


def _with_whole_requests(observed: list[Observed], device: torch.device) -> list[Observed]:
    """Some of a request's drafts may have skipped, but its numbers must leave as one array."""
    shares = Counter(n for each in observed for n in {row.sequence for row in each.rows})
    whole, divided = [], defaultdict(list)
    for each in observed:
        if any(shares[row.sequence] > 1 for row in each.rows):
            divided[each.rows[0].request.observers].append(each)
        else:
            whole.append(each)
    for parts in divided.values():
        rows = [row for part in parts for row in part.rows]
        order = sorted(range(len(rows)), key=lambda place: rows[place].logits_row)
        places = upload([(place,) for place in order], device)[0]
        numbers: list[channel.Columns] = [
            [torch.cat([_side_by_side(x, device) for x in of_parts]).index_select(0, places)]
            for of_parts in zip(*(part.numbers for part in parts), strict=True)
        ]
        whole.append(Observed([rows[place] for place in order], numbers))
    return whole


def _side_by_side(columns: channel.Columns, device: torch.device) -> Tensor:
    to_device = torch_utils.async_tensor_h2d
    moved = (
        x if x.device == device else to_device(x.contiguous().numpy(), device) for x in columns
    )
    return torch.cat([x.float() for x in moved], 1)


def to_front_end(
    observed: Sequence[Observed], request_ids: Sequence[str], scores: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """By request: its rows of the channel. `scores` are what vLLM itself had put there."""
    sent = dict(scores)
    for rows, numbers in observed:
        sizes = Counter(request_ids[row.sequence] for row in rows)  # a request's rows are adjacent
        start = 0
        for name, lines in zip(sizes, channel.pack(numbers).split([*sizes.values()]), strict=True):
            own, start = slice(start, start + sizes[name]), start + sizes[name]
            if name in scores:
                lines = channel.pack([[x[own] for x in xs] for xs in numbers], scores[name])
            sent[name] = lines
    return sent
