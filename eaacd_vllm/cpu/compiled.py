"""Our own loops for the CPU. Numba, which vLLM depends on, needs no C compiler."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

compiled = numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
_POOL = ThreadPoolExecutor()


def in_parts(loop: Callable[..., None], parts: int, *arguments: Any) -> None:
    """Runs `loop(*arguments, part, parts)` for each part, side by side."""
    others = [_POOL.submit(loop, *arguments, part, parts) for part in range(1, parts)]
    loop(*arguments, 0, parts)
    for other in others:
        other.result()
