"""The formats in which a step's numbers cross from the worker to the API process.

Both borrow the field of `prompt_logprob_token_ids`, the only array that vLLM passes on from any
step.

An observed request gets one float32 array with a line for each token: the width of each observer's
numbers, then those numbers. If the field has scores to carry too, they end the line, after their
shape. The counts for /metrics are one table for the whole step.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Columns = Sequence[Tensor]  # one observer's numbers: each [R, W], on the device or the host

# What the kernel `tally` gives for a row.
TALLIED = ("changed_tokens", "lambda", "masked_tokens", "masked_rows", "entropy_tokens")
# The table's columns: the method's place in the server's list, then each counter's name.
COUNTED = ("method", *TALLIED, "skipped_tokens", "shadow_tokens")
COUNTS_ID = "\0eaacd_counts"  # in place of a request's id


class StepCounts(NamedTuple):
    """As they leave the worker, which cannot wait for the device to put them together."""

    table: Tensor  # [requests, most tokens, `COUNTED`], with what the host knows
    contrasted: Tensor  # [R]: the lines of the flattened table that `tallies` belong to
    tallies: Tensor  # [R, `TALLIED`]

    def as_entries(self) -> dict[str, Tensor]:
        return dict(zip(_ENTRIES, self, strict=True))

    @classmethod
    def pop_from(cls, entries: dict[str, Tensor]) -> "StepCounts | None":
        return cls(*map(entries.pop, _ENTRIES)) if _ENTRIES[0] in entries else None

    def whole_table(self) -> NDArray:
        table, contrasted, tallies = (part.numpy() for part in self)
        table.reshape(-1, len(COUNTED))[contrasted, 1 : 1 + len(TALLIED)] = tallies
        return table


_ENTRIES = [f"{COUNTS_ID}.{name}" for name in StepCounts._fields]


def pack(observed: Sequence[Columns], scores: Tensor | None = None) -> Tensor:
    """[R, total] on the host, with contiguous rows. The copy is only queued: the array is valid
    once the step's sampled tokens, which are copied after it, have arrived. `scores` needs R to
    be 1."""
    widths = tuple(sum(part.shape[1] for part in columns) for columns in observed)
    parts = [part for columns in observed for part in columns]
    if scores is not None:
        parts += [torch.tensor([scores.shape]), scores.reshape(1, -1)]
    device = next((part.device for part in parts if part.is_cuda), parts[0].device)
    header = _header(widths, device).expand(len(parts[0]), -1)
    lines = torch.cat([header, *(_moved(part, device) for part in parts)], 1)
    packed = torch.empty(lines.shape, dtype=torch.float32, pin_memory=lines.is_cuda)
    return packed.copy_(lines, non_blocking=True)


@functools.lru_cache(64)
def _header(widths: tuple[int, ...], device: torch.device) -> Tensor:
    return _moved(torch.tensor([widths], dtype=torch.float32), device)


def _moved(part: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned, contiguous memory does not wait for the device."""
    if part.device == device:
        return part
    return part.contiguous().pin_memory().to(device, non_blocking=True)


def unpack(packed: Tensor, observers: int) -> tuple[list[NDArray], Tensor | None]:
    """Each observer's numbers [tokens, W], and the scores."""
    array = packed.numpy()
    ends = observers + array[0, :observers].astype(np.int64).cumsum()
    _, *numbers, rest = np.split(array, [observers, *ends], axis=1)
    if not rest.size:
        return numbers, None
    return numbers, torch.from_numpy(rest[0, 2:].reshape(rest[0, :2].astype(int)))
