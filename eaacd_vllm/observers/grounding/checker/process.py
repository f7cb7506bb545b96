"""A `Checker` in a child process, behind a bounded queue that serves sessions in turn.

One thread starts the child, sends it a batch at a time, and starts another if it dies. Callers
only append to the queue, so they never wait for the child.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaacd_vllm.errors import Unavailable, UserError
from eaacd_vllm.observers.grounding.checker.claims import Claim
from eaacd_vllm.observers.grounding.checker.file import CheckerFile
from eaacd_vllm.observers.grounding.checker.judging import Verdict

logger = logging.getLogger(__name__)

MOST_WAITING = 2048  # claims
_SILENCE = 120  # seconds without an answer to a batch, after which the child counts as dead
_CHILD = "from eaacd_vllm.observers.grounding.checker.child import main; main()"


class _Job(NamedTuple):
    future: Future[Verdict]
    parts: list[Claim]  # a long claim takes its turn for each, so that it holds nobody up
    verdicts: list[Verdict]


@dataclass(eq=False)
class Session:
    """The claims that share some sources, such as those of one answer."""

    process: "CheckerProcess"
    sources: Sequence[str]
    is_closed: bool = False

    def judge(self, claim: Claim) -> Future[Verdict]:
        """It raises `Unavailable` if the checker is overloaded, is restarting, or fails on it."""
        return self.process._submit(self, claim)

    def close(self) -> None:
        """Cancels the claims that have no verdict yet, and frees the sources' index."""
        self.process._release(self)


class CheckerProcess:
    def __init__(self, file: CheckerFile, device: str = "cpu", limit: int = MOST_WAITING) -> None:
        self._file, self._device, self._limit = file, device, limit
        self._batch = 4 if device == "cpu" else 64
        self._changed = threading.Condition()
        self._queues: dict[Session, deque[tuple[_Job, Claim]]] = {}  # in the order of their turns
        self._pending: dict[Future[Verdict], Session] = {}
        self._child: subprocess.Popen | None = None
        self._is_loaded = False
        self._started: Future[None] = Future()
        self._closed = threading.Event()
        threading.Thread(target=self._supervise, name="checker", daemon=True).start()

    def wait_until_ready(self) -> None:
        """Raises `UserError` if the model cannot load. Until this returns, every claim fails."""
        self._started.result()

    @property
    def is_up(self) -> bool:
        return self._is_loaded and self._child is not None and self._child.poll() is None

    @property
    def waiting(self) -> int:
        """The claims that have no verdict yet."""
        return len(self._pending)

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def open(self, sources: Sequence[str]) -> Session:
        return Session(self, sources)

    def close(self) -> None:
        """Ends the child for good. It also ends by itself when this process does."""
        self._closed.set()
        _settle(self._started, Unavailable("The checker was closed."))
        if self._child:
            self._child.kill()

    def _submit(self, session: Session, claim: Claim) -> Future[Verdict]:
        job = _Job(Future(), claim.parts(), [])
        with self._changed:
            if session.is_closed:
                job.future.cancel()
            elif not self._is_loaded:
                job.future.set_exception(Unavailable("The checker is restarting."))
            elif self.waiting >= self._limit:
                job.future.set_exception(Unavailable("The checker's queue is full."))
            else:
                self._pending[job.future] = session
                job.future.add_done_callback(self._forget)
                self._queues.setdefault(session, deque()).extend((job, p) for p in job.parts)
                self._changed.notify()
        return job.future

    def _forget(self, future: Future[Verdict]) -> None:
        with self._changed:
            del self._pending[future]

    def _release(self, session: Session) -> None:
        with self._changed:
            session.is_closed = True
            self._queues.pop(session, None)
            futures = [future for future, owner in self._pending.items() if owner is session]
        for future in futures:
            future.cancel()

    def _supervise(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            try:
                self._run_child()
            except Exception as error:
                if not self._started.done():
                    cause = UserError(f"The checker's process ended as it started: {error!r}")
                    _settle(self._started, error if isinstance(error, UserError) else cause)
                    self._closed.set()
                elif not self._closed.is_set():
                    logger.warning("The checker stopped, and will start again: %r", error)
            with self._changed:
                pause = 0.0 if self._is_loaded else min(2 * pause + 1, 30)
                self._is_loaded = False
                self._queues.clear()
                futures = list(self._pending)
            for future in futures:
                _settle(future, Unavailable("The checker stopped, and is restarting."))

    def _run_child(self) -> None:
        # The child is no `multiprocessing.Process`, since a daemonic process may not start one.
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-c", _CHILD, str(theirs.fileno()), str(os.getpid())]
            child = self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=_environment()
            )
        try:
            with ours, ours.makefile("rb") as replies:

                def ask(*message: Any) -> Any:
                    ours.sendall(pickle.dumps(message))
                    return pickle.load(replies)

                if cause := ask(self._file, self._device):
                    raise UserError(cause)
                ours.settimeout(_SILENCE)
                self._is_loaded = True
                _settle(self._started, None)
                indexed: set[Session] = set()
                while child.poll() is None and not self._closed.is_set():
                    self._exchange(ask, indexed)
                raise ChildProcessError(f"exit status {child.returncode}")
        finally:
            child.kill()
            child.wait()

    def _exchange(self, ask: Any, indexed: set[Session]) -> None:
        """The child knows each session in `indexed` by its `id`, and has its sources."""
        with self._changed:
            self._changed.wait_for(lambda: self._queues, timeout=0.2)
            batch, closed = self._next_batch(), {each for each in indexed if each.is_closed}
        if not batch and not closed:
            return
        opened = {each for each, _, _ in batch} - indexed
        indexed -= closed
        indexed |= opened
        claims = [(id(session), part) for session, _, part in batch]
        results = ask({id(each): each.sources for each in opened}, claims, [*map(id, closed)])
        for (_, job, _), result in zip(batch, results, strict=True):
            if isinstance(result, str):
                _settle(job.future, Unavailable(f"The checker failed: {result}"))
                continue
            job.verdicts.append(result)
            if len(job.verdicts) == len(job.parts):
                _settle(job.future, Verdict.of_parts(job.verdicts))

    def _next_batch(self) -> list[tuple[Session, _Job, Claim]]:
        batch: list[tuple[Session, _Job, Claim]] = []
        while self._queues and len(batch) < self._batch:
            session = next(iter(self._queues))
            queue = self._queues.pop(session)
            job, part = queue.popleft()
            if not job.future.done():
                batch.append((session, job, part))
            if queue:
                self._queues[session] = queue
        return batch


def _settle(future: Future, outcome: Verdict | Exception | None) -> None:
    with suppress(InvalidStateError):  # it is cancelled, or settled already
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _environment() -> dict[str, str]:
    """The child takes a quarter of the cores, at most four, and leaves them alone when idle."""
    threads = str(min(4, max(1, len(os.sched_getaffinity(0)) // 4)))
    return os.environ | {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "passive",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
