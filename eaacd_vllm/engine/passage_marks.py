"""Each request's passage, in fixed memory, so that a CUDA graph can read it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.utils import torch_utils


class PassageMarks:
    def __init__(self, slots: int, length: int, device: torch.device) -> None:
        self._marks = torch.zeros((slots, length), dtype=torch.bool, device=device)
        self.mark(0, [(2, 6)])  # start-up's own calls use this slot, and should hide something

    def mark(self, slot: int, spans: Sequence[tuple[int, int]]) -> None:
        marks = np.zeros(self._marks.shape[1], bool)
        for start, end in spans:
            marks[start:end] = True
        marks[0] = False  # an attention sink
        torch_utils.async_tensor_h2d(marks, out=self._marks[slot])

    def before(self, slots: Tensor, positions: Tensor, length: int) -> Tensor:
        """[R, `length`]: the marked positions that precede each row's own."""
        earlier = torch.arange(length, device=slots.device) < positions[:, None]
        return self._marks[:, :length].index_select(0, slots) & earlier
