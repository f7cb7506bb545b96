"""An answer's mean hidden states as a journal holds them: a seventh of the size of JSON numbers."""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The states are RMS-normed, so they are far from this type's limits.
_STORED = np.dtype("<f2")


def pack(values: Sequence[float]) -> str:
    return base64.b64encode(np.asarray(values, _STORED).tobytes()).decode()


def unpack(text: str) -> NDArray:
    return np.frombuffer(base64.b64decode(text, validate=True), _STORED)
