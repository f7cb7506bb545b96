"""Faults planted in a captured method must stop the start, or the rehearsal would prove nothing."""

import json
import subprocess

import pytest

from tests.support.forking import ROOT, python
from tests.support.server import INTERPRETER, environment

pytestmark = pytest.mark.rehearsal


@pytest.fixture(scope="module")
def endings(checkpoint):
    command = [python(), "-m", "tests.rehearsal.plant", checkpoint("granite")]
    env = environment(INTERPRETER | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.partition("ENDINGS")[2].splitlines()[0])


def test_a_host_read_fails_the_capture(endings):
    assert "_local_scalar_dense.default is not permitted" in endings["host read"]


@pytest.mark.parametrize("fault", ["baked-in value", "stale pointer"])
def test_the_self_check_refuses_to_serve(endings, fault):
    assert "self-check 'graphs' failed" in endings[fault]
    assert "--enforce-eager" in endings[fault]
