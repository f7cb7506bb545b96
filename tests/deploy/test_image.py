"""The Dockerfile, as far as it can be tested with no Docker engine."""

import re
import shutil
import sys
from importlib.metadata import version

import pytest

from eaacd_vllm.upstream import releases
from tests.support.tools import IN_CI, ROOT, run

pytestmark = pytest.mark.slow

VLLM_VERSION = f"{releases.SUPPORTED[-1]}.0"
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_hadolint_finds_nothing():
    assert run("hadolint", "Dockerfile") == ""


def test_the_base_image_is_the_pinned_vllm():
    assert re.findall(r"^FROM (\S+)", DOCKERFILE, re.M) == [f"vllm/vllm-openai:v{VLLM_VERSION}"]


@pytest.mark.skipif(not IN_CI, reason="installs vLLM again, from uv's cache or not; set CI=true")
def test_the_install_step_changes_none_of_vllms_packages(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)

    # In place of the base image: vLLM alone, at the versions of this environment.
    python, pins = tmp_path / "image/bin/python", tmp_path / "pins.txt"
    pins.write_text(
        run("uv", "pip", "freeze", "--python", sys.executable, "--exclude", "eaacd-vllm")
    )
    run("uv", "venv", "--python", sys.executable, tmp_path / "image")
    install = ("pip", "install", "--link-mode=symlink", "--constraints", pins)
    run("uv", *install, "--python", python, f"vllm=={VLLM_VERSION}")
    before = set(run("uv", "pip", "freeze", "--python", python).splitlines())

    (step,) = re.findall(r"^RUN --mount=type=bind,target=/src (.+)", DOCKERFILE, re.M)
    run(*step.replace("/src", str(context)).split(), "--python", python)

    after = set(run("uv", "pip", "freeze", "--python", python).splitlines())
    assert before - after == set()
    added = {re.split("[ =]", line)[0] for line in after - before}
    assert added == {"eaacd-vllm", "ahocorasick-rs", "sentencex"}
    shutil.rmtree(context)
    probe = (
        "from importlib import metadata, resources;"
        "assert (resources.files('eaacd_vllm.cli.explain') / 'page.html').is_file();"
        "import eaacd_vllm.cli.explain.command;"
        "metadata.entry_points(group='vllm.general_plugins')['eaacd'].load();"
        "print(metadata.version('eaacd-vllm'))"
    )
    assert run(python, "-I", "-c", probe).strip() == version("eaacd-vllm")
