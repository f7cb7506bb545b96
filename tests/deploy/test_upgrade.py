"""Ways to configure the deployment files of 0.1.0. Each still starts the server that it did.

That release's files gave every result in `CASES`.
"""

import json
import re

import pytest

from tests.deploy.containers import (
    DOCKERFILE,
    SECRETS,
    Container,
    compose_config,
    copy_deploy,
    from_compose,
    from_kubernetes,
)
from tests.support import forking
from tests.support.tools import run

pytestmark = pytest.mark.slow

# `vllm serve`'s own parser, in another process because loading plugins patches vLLM.
PARSE = """
import json, os, sys
from pathlib import Path
from unittest import mock
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from eaacd_vllm.options import parse_server_options
from eaacd_vllm.plugin import decoding_flags

def started(args, env, workdir):
    os.chdir(workdir)
    with mock.patch.dict(os.environ, env):
        flags = make_arg_parser(FlexibleArgumentParser()).parse_args(args)
        decoding, config = decoding_flags(flags)
    found = {"model": flags.model_tag, "port": flags.port, "ranks": flags.tensor_parallel_size}
    if decoding is None:
        return found | {"decoding": None, "config": config}
    server = parse_server_options(decoding, config)
    options = server.defaults.model_dump(exclude_defaults=True)
    options |= server.startup.model_dump(exclude_defaults=True)
    if path := options.get("risk_model"):
        options["risk_model"] = Path(path).read_text()
    return found | {"decoding": server.defaults.decoding} | options

load_general_plugins()
print(json.dumps([started(*container) for container in json.loads(sys.argv[1])]))
"""
DEFAULT = {
    "model": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "port": 8000,
    "ranks": 1,
    "decoding": "eaacd",
}
FILES = {
    "risk.json": "the owner's risk file",
    "tuned.json": '{"version": 1, "eaacd_beta": 2}',
    "serve.yaml": "tensor-parallel-size: 2\ndecoding-config: { eaacd_beta: 2 }",
}


def compose(env=None, dotenv="", override="{}"):
    def container(folder):
        (folder / "deploy/.env").write_text(dotenv)
        (folder / "deploy/override.yaml").write_text(f"services:\n  server: {override}")
        files = (f"--file={folder}/deploy/{name}.yaml" for name in ("compose", "override"))
        return from_compose(compose_config(*files, env=SECRETS | (env or {})), folder / "root")

    return container


def overlay(*operations, merge=None):
    """It also has `FILES` in a ConfigMap of its own, at /etc/eaacd."""
    mount = {"name": "config", "mountPath": "/etc/eaacd"}
    pod = {
        "containers": [{"name": "server", "volumeMounts": [mount]} | (merge or {})],
        "volumes": [{"name": "config", "configMap": {"name": "eaacd-config"}}],
    }
    target = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "eaacd"}}
    patches = [{"patch": json.dumps(target | {"spec": {"template": {"spec": pod}}})}]
    for op, place, value in operations:
        path = f"/spec/template/spec/containers/0/args/{place}"
        patch = json.dumps([{"op": op, "path": path, "value": value}])
        patches.append({"target": {"kind": "StatefulSet"}, "patch": patch})
    generator = {"name": "eaacd-config", "files": [*FILES]}
    kustomization = {"resources": ["deploy/kubernetes"], "namePrefix": "ours-", "namespace": "ml"}
    kustomization |= {"configMapGenerator": [generator], "patches": patches}

    def container(folder):
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
        return from_kubernetes(run("kustomize", "build", folder), folder / "root")

    return container


def image(folder):
    (command,) = re.findall(r"^CMD (.+)", DOCKERFILE, re.M)
    return Container(folder / "root", json.loads(command), {}, "/home/vllm/.cache")


CASES = {  # how the container is configured, and how its server differs from `DEFAULT`
    "the image alone": (image, {}),
    "only the secrets": (compose(), {}),
    "variables": (
        compose({"MODEL": "m", "DECODING": "dola,eaacd", "DECODING_CONFIG": '{"end_lambda": 2}'}),
        {"model": "m", "decoding": "dola", "end_lambda": 2},
    ),
    "an .env file": (
        compose(dotenv="""MODEL=m\nDECODING_CONFIG={"decline_text": "I can't say."}"""),
        {"model": "m", "decline_text": "I can't say."},
    ),
    "a mounted configuration": (
        compose(
            {"DECODING_CONFIG": "/etc/eaacd/tuned.json"},
            override="{ volumes: [../tuned.json:/etc/eaacd/tuned.json:ro] }",
        ),
        {"eaacd_beta": 2},
    ),
    "a fitted file in the working directory": (
        compose(
            {"DECODING_CONFIG": '{"risk_model": "risk.json"}'},
            override="{ volumes: [../risk.json:/home/vllm/risk.json:ro] }",
        ),
        {"risk_model": FILES["risk.json"]},
    ),
    "another command": (
        compose(override="{ command: [m, --decoding=temper, -tp=2] }"),
        {"model": "m", "decoding": "temper", "ranks": 2},
    ),
    "an overlay that changes no argument": (overlay(), {}),
    "an overlay by position": (
        overlay(("replace", 0, "m"), ("add", 2, "--decoding-config=/etc/eaacd/tuned.json")),
        {"model": "m", "eaacd_beta": 2},
    ),
    "an overlay with vLLM's own file": (
        overlay(("add", "-", "--config"), ("add", "-", "/etc/eaacd/serve.yaml")),
        {"ranks": 2, "eaacd_beta": 2},
    ),
    "an overlay with a fitted file": (
        overlay(("add", "-", '--decoding-config={"risk_model": "/etc/eaacd/risk.json"}')),
        {"risk_model": FILES["risk.json"]},
    ),
    "an overlay for stock vLLM": (
        overlay(merge={"args": ["m"]}),
        {"model": "m", "decoding": None, "config": None},
    ),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    commands = []
    for configure, _ in CASES.values():
        folder = tmp_path_factory.mktemp("upgrade")
        copy_deploy(folder)
        for name, text in FILES.items():
            (folder / name).write_text(text)
        container = configure(folder)
        commands.append([container.args, container.env, str(container.workdir)])
    printed = run(forking.python(), "-c", PARSE, json.dumps(commands))
    return dict(zip(CASES, json.loads(printed.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_it_starts_the_same_server(servers, case):
    assert servers[case] == DEFAULT | CASES[case][1]
