import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
IN_CI = os.environ.get("CI") == "true"


def tool(name):
    """The path of a program. Without it a test is skipped, but in CI that would hide the test."""
    if path := shutil.which(name):
        return path
    (pytest.fail if IN_CI else pytest.skip)(f"{name} is not on PATH; see .ci/tools")


def run(name, *arguments, env=None):
    """The output of a program that must succeed, run in the repository's root."""
    done = subprocess.run(
        [tool(name), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
