import contextlib
import functools
import gc
import json
import os

import pytest

from tests.support import forking, garbage, scheduling
from tests.support.server import serve

os.environ["OMP_NUM_THREADS"] = "1"  # the tensors are tiny, and the other worker needs its core


def pytest_configure(config):
    garbage.take_over_freezing()
    if forking.LAUNCHER not in os.environ:  # xdist's workers inherit it
        stack = contextlib.ExitStack()
        stack.enter_context(forking.launcher())
        config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make little garbage
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """`-m older` imports only the files that have that marker, since imports take a while."""
    marker = config.option.markexpr
    if marker in ("slow", "rehearsal", "older") and collection_path.match("test_*.py"):
        return f"mark.{marker}" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_modifyitems(items):
    scheduling.put_long_files_first(items)


def pytest_xdist_make_scheduler(config, log):
    return scheduling.ByFile(config, log)


def pytest_runtest_setup():
    garbage.freeze_survivors()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint, by its name in `support/checkpoints.py`."""
    from tests.support.checkpoints import build_checkpoint

    return functools.cache(lambda name: build_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def server(checkpoint):
    """Tiny Qwen1.5-MoE with every method. It prefills in chunks of 256, or of 32 beside others."""
    config = {"cd_amateur": str(checkpoint("dense")), "risk_layers": [2, 6]}
    with serve(
        checkpoint("qwen"),
        *("--decoding", "eaacd,cad,dola,end,scmoe,cd", "--decoding-config", json.dumps(config)),
        *("--max-num-batched-tokens", 256, "--long-prefill-token-threshold", 32),
        *("--max-num-seqs", 32, "--kv-cache-memory-bytes", 2**28, "--max-logprobs", 259),
        *("--enable-prompt-tokens-details", "--enable-scale-out", "--trust-request-chat-template"),
        env={"VLLM_ENABLE_COHERE_API": "1"},
    ) as running:
        yield running


@pytest.fixture(scope="session")
def reference(checkpoint):
    """The reference for `server`."""
    from tests.support.reference import Reference

    return Reference(checkpoint("qwen"), amateur=checkpoint("dense"))
