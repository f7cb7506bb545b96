"""The kernels without a GPU, run by Triton's interpreter. tests/rehearsal compiles them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import INTERPRETER, environment

pytestmark = pytest.mark.slow


def test_kernels_under_the_interpreter():
    folder = Path(__file__).with_name("kernels")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder]
    run = subprocess.run(command, env=environment(INTERPRETER), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]
