"""What earlier releases answered. `data/version1` is from 318ea43, and `version2` from 242b8d6.

Replies were recorded without nulls, ids, times and the wording of errors.
"""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).parents[1] / "data"
# A part of the prompt's tokens on /v1/messages, by what earlier requests left in the cache.
CACHED = {"input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"}


def read(path):
    return json.loads(Path(path).read_text())


def exchanges(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def assert_holds(new, old, ignore=(), where=""):
    """Every value of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key in old.keys() - ignore:
            assert_holds(new[key], old[key], ignore, f"{where}/{key}")
    elif isinstance(old, list):
        for index, (mine, theirs) in enumerate(zip(new, old, strict=True)):
            assert_holds(mine, theirs, ignore, f"{where}/{index}")
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old), where


def assert_replays(server, exchange):
    request = exchange["request"]
    if request.get("temperature"):  # those releases flattened every sample
        request = request | {"vllm_xargs": request.get("vllm_xargs", {}) | {"eaacd_flatten": "on"}}
    response = server.post(exchange["route"], **request)
    assert response.status_code == exchange["status"], response.text
    reply = response.json()
    if request.get("echo") and request.get("return_token_ids"):
        # Stock vLLM 0.36 echoes no prompt beside token ids, so each takes a request of its own.
        echoed = server.post(exchange["route"], **request | {"return_token_ids": False}).json()
        for choice, other in zip(reply["choices"], echoed["choices"], strict=True):
            choice["logprobs"] = other["logprobs"]
    assert_holds(reply, exchange["reply"], ignore=CACHED)
