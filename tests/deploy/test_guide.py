"""The deployment guide's commands, and real servers from what they would start.

A tiny Qwen3-MoE stands in for the large one. With no Docker engine or cluster, `up` and `apply`
only render the manifests, and `containers.py` does the mounting.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.deploy.containers import DOCKERFILE, copy_deploy, from_compose, from_kubernetes
from tests.deploy.prometheus import PANELS
from tests.support.checker import checker_file
from tests.support.compare import assert_matches_reference, random_prompt
from tests.support.manual import DEFAULT_URL, shell_blocks
from tests.support.reference import Reference
from tests.support.server import environment, serve
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow

BLOCKS = shell_blocks("docs/guides/deployment.md")
INSTALL, CONFIGURE, RESTART, ASK, DOCKER, COMPOSE, KUBERNETES = BLOCKS
LARGE_MODEL = shlex.split(RESTART)[2]
KEY = "key"
STAND_INS = """
docker() { docker-compose $2 $3 config --format json; }
kubectl() { if [[ $1 == apply ]]; then kustomize build "${@: -1}"; fi; }
"""


def shell(code, folder, key=KEY):
    command = ["bash", "-eo", "pipefail", "-c", code]
    env = environment({"VLLM_API_KEY": key, "no_proxy": "*"})
    done = subprocess.run(command, cwd=folder, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model(checkpoint):
    return str(checkpoint("qwen3"))


def assert_serves_as_the_guide_says(server, folder):
    """EAACD for those who ask, the plain answer for the others, and judged sentences."""
    reference, prompt = Reference(server.model), random_prompt(7)
    assert_matches_reference(server, reference, prompt, {"decoding": "eaacd"})
    (default,) = server.complete(prompt, max_tokens=8)
    steps = reference.steps(prompt + default["token_ids"][:-1], {}, first=len(prompt) - 1)
    assert default["token_ids"] == [step.plain.argmax() for step in steps]
    assert default["token_ids"] != [step.logprobs.argmax() for step in steps]

    before = server.metric("eaacd_tokens_total", method="eaacd")
    (choice,) = json.loads(shell(ASK.replace(DEFAULT_URL, server.url), folder))["choices"]
    assert 0 <= choice["message"]["sentences"][0]["unsupported"] <= 1
    assert server.metric("eaacd_tokens_total", method="eaacd") > before


def test_the_three_steps(model, tmp_path):
    # test_image.py installs the checkout beside a stock vLLM, and finds its packages unchanged.
    assert shlex.split(INSTALL, comments=True) == ["pip", "install", "."]
    shell(CONFIGURE, tmp_path)
    flags = shlex.split(RESTART.replace("\\\n", ""))[3:]
    flags[flags.index("--tensor-parallel-size") + 1] = "1"
    flags[-1] = tmp_path / flags[-1]
    with serve(model, *flags, env={"VLLM_API_KEY": KEY}) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        assert_serves_as_the_guide_says(server, tmp_path)


def put_in_the_cache(weights, name, cache):
    """As a download from the hub would."""
    repository, commit = cache / "huggingface/hub" / f"models--{name}".replace("/", "--"), "0" * 40
    shutil.copytree(weights, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


@pytest.fixture(scope="module", params=["compose", "kubernetes"])
def deployed(request, model, tmp_path_factory):
    """With a risk file and a checker's file beside the guide's configuration."""
    for name in ("docker-compose", "kustomize"):
        tool(name)
    folder = tmp_path_factory.mktemp(request.param)
    checker = json.loads(Path(checker_file(folder)).read_text())
    risk = {"version": 1, "model": model, "method": "plain", "intercept": 0, "terms": {}}
    fitted = {
        "checker.json": json.dumps(checker | {"model": "tiny/checker"}),
        "risk.json": json.dumps(risk | {"threshold": 0.9, "error_rate": 0.1}),
    }
    copy_deploy(folder, fitted)
    shell(CONFIGURE, folder)
    config = json.loads((folder / "decoding.json").read_text())
    config |= {"grounding_checker": "checker.json", "risk_model": "risk.json"}
    (folder / "decoding.json").write_text(json.dumps(config))

    if request.param == "compose":
        commands = re.sub(r"GPUS=\d", "GPUS=1", COMPOSE.replace(LARGE_MODEL, model))
        container = from_compose(shell(STAND_INS + commands, folder), folder / "root")
    else:
        manifest = folder / "deploy/kubernetes/statefulset.yaml"
        manifest.write_text(re.sub(r"ibm-granite/\S+", model, manifest.read_text()))
        rendered = shell(STAND_INS + KUBERNETES, folder)
        container = from_kubernetes(rendered, folder / "root", {"api-key": KEY})

    # With no network, the checker can load only if it looks in the cache volume.
    put_in_the_cache(checker["model"], "tiny/checker", container.cache)
    cache = {"HF_HUB_OFFLINE": "1", "HF_HOME": None, "HF_HUB_CACHE": None, "XDG_CACHE_HOME": None}
    with serve(*container.args, env=cache | container.env) as server:
        server.http.headers["Authorization"] = f"Bearer {container.env['VLLM_API_KEY']}"
        yield server


def test_a_container_serves_as_the_guide_says(deployed, tmp_path):
    assert_serves_as_the_guide_says(deployed, tmp_path)
    assert httpx.get(f"{deployed.url}/v1/decoding", trust_env=False).status_code == 401


def judge(server, reply):
    messages = [{"role": "user", "content": "How long?"}, {"role": "assistant", "content": reply}]
    return server.post("/v1/decoding/ground", messages=messages)


def test_the_fitted_files_beside_the_configuration_are_used(deployed):
    sentences = judge(deployed, "It takes 7 days. It takes 8 days.").json()["sentences"]
    assert [sentence["flagged"] for sentence in sentences] == [True, False]
    (choice,) = deployed.complete("Risky", {"risk": "report"})
    assert choice["risk"] == 0.5


def test_every_metric_that_an_alert_or_a_panel_names_is_exported(deployed):
    deployed.complete("The histogram appears with the first risk.", {"risk": "report"})
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    queries = [*group["rules"], *(target for targets in PANELS.values() for target in targets)]
    named = set(re.findall(r"(?:eaacd_|vllm:)\w+", " ".join(each["expr"] for each in queries)))
    exported = set(re.findall(r"^[\w:]+", deployed.http.get("/metrics").text, re.M))
    assert "eaacd_checker_queue" in named <= exported


def api_process(server):
    """A forked server is no child of `server.process`."""
    return int(re.search(r"\(APIServer pid=(\d+)\)", server.log())[1])


def test_a_dead_checker_is_counted_and_fails_no_probe(deployed):
    children = psutil.Process(api_process(deployed)).children()
    (checker,) = (child for child in children if "checker.child" in " ".join(child.cmdline()))
    checker.kill()
    assert judge(deployed, "It takes 8 days.").status_code == 503
    assert deployed.metric("eaacd_checker_failures_total") == 1

    pod = yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())["spec"]
    (container,) = pod["template"]["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        url = deployed.url + container[probe]["httpGet"]["path"]
        assert httpx.get(url, trust_env=False).status_code == 200
    (check,) = re.findall(r"^ +CMD (.+)", DOCKERFILE, re.M)
    run(*json.loads(check.replace(DEFAULT_URL, deployed.url)))


@pytest.mark.parametrize("commands", [DOCKER, COMPOSE, KUBERNETES], ids=["run", "up", "apply"])
def test_no_command_starts_a_server_without_a_key(commands, tmp_path):
    tool("docker-compose")
    copy_deploy(tmp_path)
    shell(CONFIGURE, tmp_path)
    stand_ins = "docker() { :; }\n" if commands == DOCKER else STAND_INS
    with pytest.raises(AssertionError, match="VLLM_API_KEY"):
        shell(stand_ins + commands, tmp_path, key="")


def test_the_configuration_is_applied_on_the_servers_side():
    """A client-side apply copies each object into an annotation of at most 256 KiB."""
    assert "kubectl apply --server-side " in KUBERNETES
