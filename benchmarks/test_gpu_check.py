"""What the GPU check decides before it starts a server."""

import json
import os
import subprocess

import pytest

from benchmarks.harness import ROOT, random_weights_environment
from benchmarks.speed import sizing

GIB = 2**30
QWEN = json.loads((ROOT / "tests/data/shapes/qwen1.5-moe/config.json").read_text())
PARAMETERS, EMBEDDINGS = 14.3e9, 2 * 151_936 * 2048  # of the published model


@pytest.mark.parametrize("free_gib", [15, 22, 39, 78])
def test_the_model_and_its_cache_fit_the_card(free_gib):
    layers, cache = sizing.layers_that_fit(QWEN, free_gib * GIB), sizing.cache_gib(free_gib * GIB)
    weights = 2 * (EMBEDDINGS + (PARAMETERS - EMBEDDINGS) * layers / 24)
    assert weights / GIB + cache < 0.82 * free_gib
    assert cache * GIB > 128 * (256 + 64) * layers * 2 * 2048 * 2  # the largest batch's tokens
    assert (layers == 24) == (free_gib == 78)


def test_a_card_that_is_too_small_is_told_what_it_needs():
    with pytest.raises(SystemExit, match="need a GPU with 7 GiB free, and this one has 4"):
        sizing.layers_that_fit(QWEN, 4 * GIB)


def test_servers_keep_the_callers_python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/theirs")
    assert random_weights_environment(10, 0.5)["PYTHONPATH"] == f"/theirs:{ROOT}"


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--ful"], {}, "Usage"),
        ([], {"STEPS": "speed"}, "no step speed; STEPS takes any of: default values cost"),
        ([], {"STRETCH": "1.5"}, "a whole number"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(tmp_path, arguments, env, cause):
    command = [ROOT / "benchmarks/gpu_check.sh", *arguments]
    done = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True)
    assert done.returncode == 2 and cause in done.stderr.decode()
    assert not [*tmp_path.iterdir()]
