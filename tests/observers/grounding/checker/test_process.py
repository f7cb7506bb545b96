"""The checker in a child process. SIGSTOP holds the child still, so that the queue can fill."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import wait

import psutil
import pytest

from eaacd_vllm.errors import Unavailable, UserError
from eaacd_vllm.observers.grounding.checker import CheckerProcess, Claim, Quote

SOURCES, SOUND, INVENTED = ["Refunds take days."], Claim("Refunds are slow."), Claim("It costs $7.")
LIMIT = 40


@pytest.fixture(scope="module")
def process(steered):
    with contextlib.closing(CheckerProcess(steered, limit=LIMIT)) as process:
        process.wait_until_ready()
        yield process


@contextlib.contextmanager
def stopped(process):
    os.kill(pid := process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_session_has_its_own_sources(process):
    futures = [process.open(sources).judge(SOUND) for sources in (SOURCES, ["No.", *SOURCES], [])]
    assert [f.result(60).citations for f in futures] == [[Quote(0, 0, 18)], [Quote(1, 0, 18)], []]


def test_a_long_answer_or_sentence_holds_nobody_up(process):
    finished, long_answer = [], process.open(SOURCES)
    with stopped(process):
        futures = [long_answer.judge(SOUND) for _ in range(30)]
        futures += [process.open(SOURCES).judge(c) for c in (Claim("so " * 9000 + "7"), INVENTED)]
        for future in futures:
            future.add_done_callback(finished.append)
    eventually(lambda: len(finished) == len(futures))
    assert finished.index(futures[-1]) < 8
    assert [future.result().unsupported > 0.9 for future in futures[-3:]] == [False, True, True]


def test_a_full_queue_refuses_at_once_and_cancelling_makes_room(process):
    session = process.open(SOURCES)
    with stopped(process):
        futures = [session.judge(SOUND) for _ in range(LIMIT)]
        assert process.waiting == LIMIT
        with pytest.raises(Unavailable, match="full"):
            session.judge(SOUND).result(0)
        assert futures[-1].cancel() and process.waiting == LIMIT - 1
        session.close()
        assert process.waiting == 0 and all(future.cancelled() for future in futures)
    assert session.judge(SOUND).cancelled()
    assert process.open(SOURCES).judge(INVENTED).result(60).unsupported > 0.9


def test_a_bad_claim_or_source_fails_alone(process):
    with stopped(process):
        good = [process.open(SOURCES).judge(SOUND)]
        bad = [process.open([None]).judge(SOUND), process.open(SOURCES).judge(Claim("\ud800"))]
        good.append(process.open(SOURCES).judge(SOUND))
    wait(good + bad, 60)
    assert all(isinstance(future.exception(), Unavailable) for future in bad)
    assert all(future.result().citations for future in good)


def test_a_killed_child_fails_its_claims_and_comes_back(process):
    session = process.open(SOURCES)
    assert session.judge(SOUND).result(60).citations
    with stopped(process):
        future = session.judge(SOUND)
        os.kill(process.pid, signal.SIGKILL)
    assert isinstance(future.exception(60), Unavailable) and not process.is_up
    assert isinstance(session.judge(SOUND).exception(0), Unavailable)
    eventually(lambda: process.is_up)
    assert session.judge(SOUND).result(60).citations


def test_a_model_that_cannot_load_names_the_cause(steered, tmp_path):
    broken = CheckerProcess(steered.model_copy(update={"model": str(tmp_path)}))
    with pytest.raises(UserError, match=f"Cannot load the checker's model {tmp_path}"):
        broken.wait_until_ready()
    assert not broken.is_up


DAEMON = """
import multiprocessing, os, sys, time
from eaacd_vllm.observers.grounding.checker import CheckerFile, CheckerProcess

def serve():
    process = CheckerProcess(CheckerFile.model_validate_json(sys.argv[1]))
    while not process.pid:
        time.sleep(0.01)
    print(process.pid, flush=True)
    os._exit(0)

daemon = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
daemon.start()
daemon.join()
"""


def test_a_daemonic_process_can_start_one_which_ends_with_it(steered):
    command = [sys.executable, "-c", DAEMON, steered.model_dump_json()]
    pid = int(subprocess.check_output(command, timeout=120))  # the child shares this pipe
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
