"""Which caches `decode_attention` reads. Apart from it, since Numba is slow to import."""

import torch
from torch import Tensor

_FEWEST_FLOATS = 512  # in a token's keys; a smaller model would not repay the seconds of compiling


def is_read_in_place(keys: Tensor) -> bool:
    """`keys` is [blocks, kv heads, block size, head size]."""
    wide = keys.shape[1] * keys.shape[3] >= _FEWEST_FLOATS
    return keys.dtype == torch.bfloat16 or (keys.dtype == torch.float32 and wide)
