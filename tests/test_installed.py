"""Installed outside the checkout, from a wheel (tiny Granite) and from a git URL (tiny Qwen3)."""

import json
import math
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.support.compare import (
    EAACD_CASES,
    assert_matches_reference,
    assert_steps_match,
    label,
    prompt_logprobs,
    random_prompt,
)
from tests.support.reference import Reference
from tests.support.server import VLLM, serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
UV = VLLM.with_name("uv")


def install(requirement, folder):
    """A new environment with only `requirement` in it; returns its `vllm` command.

    It borrows this environment's dependencies, as links to all but our own package.
    """
    venv.create(folder, symlinks=True)
    python, site = folder / "bin/python", Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "eaacd" not in entry.name:
            (site / entry.name).symlink_to(entry)
    subprocess.run([UV, "pip", "install", "-q", "-p", python, "--no-deps", requirement], check=True)
    where = "import eaacd_vllm, eaacd_kernels as k; print(eaacd_vllm.__file__, k.__file__)"
    paths = subprocess.check_output([python, "-c", where], cwd=folder, text=True).split()
    assert all(path.startswith(str(folder)) for path in paths)

    vllm = folder / "bin/vllm"
    vllm.write_text(f"#!{python}\n" + VLLM.read_text().partition("\n")[2])
    vllm.chmod(0o755)
    return vllm


def assert_the_command_runs(server, vllm, folder):
    """Its page needs files that are not Python."""
    command = [vllm.with_name("eaacd"), "explain", "Hi", "--max-tokens", "2", "--html"]
    subprocess.run([*command, "--url", server.url, "--api-key", "key"], cwd=folder, check=True)
    assert "eaacd changed" in (folder / "explain.html").read_text(encoding="utf-8")


def assert_the_checker_judges(server, vllm, folder):
    """On the server, and in an audit with none. Both load the head that ships in the package."""
    chats = [
        [
            {"role": "system", "content": "Shoes can be returned within 30 days."},
            {"role": "user", "content": "How long do I have?"},
            {"role": "assistant", "content": f"Shoes can be returned within {days} days."},
        ]
        for days in (30, 90)
    ]
    replies = (server.post("/v1/decoding/ground", messages=chat).json() for chat in chats)
    assert [reply["sentences"][0]["reason"] for reply in replies] == [None, "contradicted"]

    (folder / "log.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    command = [vllm.with_name("eaacd"), "audit", "log.jsonl", "--output", "audit"]
    subprocess.run(command, cwd=folder, check=True)
    results = json.loads((folder / "audit/results.json").read_text())
    assert (results["judged"], results["modes"]["decline"]["decline"]["replies"]) == (2, 1)
    assert "90 days" in (folder / "audit/report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def from_wheel(checkpoint, tmp_path_factory):
    """Also the server that is configured by files, and has an API key, a risk and the checker."""
    folder, model = tmp_path_factory.mktemp("wheel"), str(checkpoint("granite"))
    subprocess.run(
        [UV, "build", "-q", "--wheel", "-p", sys.executable, "-o", folder, ROOT], check=True
    )
    vllm = install(next(folder.glob("*.whl")), folder / "env")

    risk = {"version": 1, "model": model, "method": "eaacd", "intercept": 0, "error_rate": 0.1}
    risk |= {"threshold": 0.5, "terms": {"mean_logprob": {"mean": -1, "weight": -1}}}
    (folder / "risk.json").write_text(json.dumps(risk))
    (folder / "serve.yaml").write_text(
        "decoding: [eaacd, dola]\n"
        "max-num-batched-tokens: 16\n"
        "max-num-seqs: 4\n"
        f"decoding-config:\n  max_groups: 9\n  risk_model: {folder / 'risk.json'}\n"
        "  grounding: off\n"
    )
    with serve(model, "--config", folder / "serve.yaml", vllm=vllm, api_key="key") as server:
        yield server


@pytest.mark.parametrize("options", [*EAACD_CASES, {"eaacd_groups": 9}], ids=label)
def test_wheel_matches_the_reference(from_wheel, checkpoint, options):
    reference = Reference(checkpoint("granite"))
    assert_matches_reference(from_wheel, reference, random_prompt(40), options)


def test_the_wheel_has_the_command(from_wheel, tmp_path):
    assert_the_command_runs(from_wheel, Path(from_wheel.process.args[0]), tmp_path)


def test_the_wheel_judges_and_audits(from_wheel, tmp_path):
    assert_the_checker_judges(from_wheel, Path(from_wheel.process.args[0]), tmp_path)


def test_only_listed_methods_are_offered(from_wheel):
    response = from_wheel.post("/v1/completions", prompt="a", vllm_xargs={"decoding": "scmoe"})
    assert response.status_code == 400
    assert "one of eaacd, dola, plain, temper" in response.text
    assert "second KV cache" not in from_wheel.log()


def test_dola_without_a_candidate_layer_is_refused(from_wheel):
    response = from_wheel.post("/v1/completions", prompt="a", vllm_xargs={"decoding": "dola"})
    assert response.status_code == 400
    assert "dola_layers=low leaves no candidate" in response.text


def test_only_routes_that_never_run_the_model_are_open_without_the_api_key(from_wheel):
    body = {"model": from_wheel.model, "prompt": "a", "max_tokens": 1}
    paths = from_wheel.http.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=from_wheel.url, trust_env=False) as anonymous:
        statuses = {
            path: anonymous.request(method, path, json=body).status_code
            for path, methods in paths.items()
            for method in methods
        }
        assert anonymous.get("/metrics").is_success
    open_ = {path for path, status in statuses.items() if status != 401}
    assert {"/invocations", "/v1/decoding", "/v1/decoding/explain"} <= statuses.keys() - open_
    reading = {"/health", "/ping", "/ready", "/readyz", "/metrics", "/load", "/version"}
    assert "/health" in open_ <= reading
    assert from_wheel.http.post("/invocations", json=body).json()["choices"]


def test_risk_model_scores_each_choice(from_wheel):
    choices = from_wheel.complete("Risky", route="/v1/decoding/explain", n=3, temperature=1, seed=0)
    for choice in choices:
        mean = sum(entry["plain_logprob"] for entry in choice["trace"]) / len(choice["trace"])
        assert choice["risk"] == pytest.approx(1 / (1 + math.exp(mean + 1)))
        assert choice["abstain"] == (mean <= -1)


def test_git_url_serves_with_two_api_processes(checkpoint, tmp_path):
    repository = tmp_path / "repository"
    for name in ("eaacd_vllm", "kernels"):
        shutil.copytree(ROOT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run(git + command, check=True)
    vllm = install(f"git+{repository.as_uri()}", tmp_path / "env")

    model, config = checkpoint("qwen3"), tmp_path / "decoding.json"
    config.write_text('{"version": 1, "eaacd_shadow": "reencode", "grounding": "off"}')
    flags = ("--decoding", "eaacd", "--decoding-config", config, "--api-server-count", 2)
    with serve(model, *flags, vllm=vllm) as server:
        prompt = random_prompt(41)
        (choice,) = server.complete(prompt, max_tokens=1, prompt_logprobs=3)
        steps = Reference(model).steps(prompt[:-1], {"eaacd_shadow": "reencode"})
        assert_steps_match(prompt_logprobs(choice), steps)
        assert_matches_reference(server, Reference(model), prompt, {"eaacd_shadow": "query"})
        assert server.metric("eaacd_tokens_total", method="eaacd") == 5
        assert_the_command_runs(server, vllm, tmp_path)
        assert_the_checker_judges(server, vllm, tmp_path)
