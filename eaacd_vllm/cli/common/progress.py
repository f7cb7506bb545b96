"""Threads that work through a journalled run, under a progress bar."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from tqdm import tqdm

from eaacd_vllm.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")


@contextmanager
def resumable_pool(threads: int, total: int, name: str) -> Iterator[tuple[ThreadPool, tqdm]]:
    """ThreadPool's threads are daemons, so Ctrl-C need not wait for the requests in flight."""
    try:
        with (
            ThreadPool(max(1, min(threads, total))) as pool,
            tqdm(total=total, desc=name, file=sys.stderr, smoothing=0) as bar,
        ):
            yield pool, bar
    except (KeyboardInterrupt, UserError):
        print("The work so far is saved: the same command resumes.", file=sys.stderr)
        raise


def resumable_map(
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int, name: str
) -> list[Result]:
    results = []
    with resumable_pool(threads, len(jobs), name) as (pool, bar):
        for result in pool.imap(work, jobs):
            results.append(result)
            bar.update()
    return results
