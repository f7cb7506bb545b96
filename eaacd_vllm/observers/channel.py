"""The format in which a step's numbers cross from the worker to the API process.

A request gets one float32 array with a line for each token: the width of each observer's numbers,
then those numbers. The array borrows the field of `prompt_logprob_token_ids`, the only one that
vLLM passes on from any step. If that field has scores to carry too, they end the line, after their
shape.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Columns = Sequence[Tensor]  # one observer's numbers: each [R, W], on the device or the host


def pack(observed: Sequence[Columns], scores: Tensor | None = None) -> Tensor:
    """[R, total] on the host. The copies are only queued: the array is valid once the step's
    sampled tokens, which are copied after it, have arrived. `scores` needs R to be 1."""
    widths = [sum(part.shape[1] for part in columns) for columns in observed]
    parts = [part for columns in observed for part in columns]
    rows = len(parts[0])
    parts.insert(0, torch.tensor(widths).expand(rows, -1))
    if scores is not None:
        parts += [torch.tensor([scores.shape]), scores.reshape(1, -1)]
    sizes = [part.shape[1] for part in parts]
    # Transposed, since only a copy into contiguous memory does not wait for the device.
    pinned = any(part.is_cuda for part in parts)
    packed = torch.empty(sum(sizes), rows, dtype=torch.float32, pin_memory=pinned)
    for place, part in zip(packed.split(sizes), parts, strict=True):
        place.copy_(part.T, non_blocking=True)
    return packed.T


def unpack(packed: Tensor, observers: int) -> tuple[list[NDArray], Tensor | None]:
    """Each observer's numbers [tokens, W], and the scores."""
    array = packed.numpy()
    ends = observers + array[0, :observers].astype(np.int64).cumsum()
    _, *numbers, rest = np.split(array, [observers, *ends], axis=1)
    if not rest.size:
        return numbers, None
    return numbers, torch.from_numpy(rest[0, 2:].reshape(rest[0, :2].astype(int)))
