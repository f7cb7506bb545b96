"""Without a GPU, runs the rest of this folder in Triton's interpreter, in a process of its own.

To run a part of it: `TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= pytest tests/kernels -k NAME`.
"""

import subprocess
from pathlib import Path

import pytest

from tests.support.forking import python
from tests.support.server import INTERPRETER, environment

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_kernels_under_the_interpreter(path):
    command = [python(), "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    run = subprocess.run(command, env=environment(INTERPRETER), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:]
