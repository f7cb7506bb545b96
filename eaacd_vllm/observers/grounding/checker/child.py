"""What runs in the child of a `CheckerProcess`: it answers one batch at a time."""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker.claims import Claim
from eaacd_vllm.observers.grounding.checker.evidence import Index
from eaacd_vllm.observers.grounding.checker.judging import Checker, Verdict


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent may still finish its requests
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptor) as connection:
        _serve(connection)


def _end_with(parent: int) -> None:
    """A closed socket is not enough: the parent's forks keep it open, and loading never reads."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve(connection: socket.socket) -> None:
    requests = connection.makefile("rb")
    try:
        checker = Checker(*pickle.load(requests))
    except UserError as error:
        return connection.sendall(pickle.dumps(str(error)))
    connection.sendall(pickle.dumps(None))
    # Each is built inside `judge`, so that bad sources fail only their own claims.
    indexes: dict[int, Callable[[], Index]] = {}

    def judge(claims: list[tuple[int, Claim]]) -> list[Verdict | str]:
        try:
            return [*checker.judge_indexed([(indexes[key](), claim) for key, claim in claims])]
        except Exception as error:
            if len(claims) > 1:
                return [result for claim in claims for result in judge([claim])]
            traceback.print_exc()
            return [type(error).__name__]

    while True:
        opened, claims, released = pickle.load(requests)
        indexes |= {key: cache(partial(Index, sources)) for key, sources in opened.items()}
        connection.sendall(pickle.dumps(judge(claims)))
        for key in released:
            del indexes[key]
