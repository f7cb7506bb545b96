"""The Compose file and the Kubernetes manifests, through the tools that would apply them."""

import json
import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from eaacd_vllm.options import parse_server_options
from tests.support.tools import ROOT, run

pytestmark = pytest.mark.slow

COMPOSE = ("docker-compose", "--file", "deploy/compose.yaml", "config", "--format", "json")
SECRETS = {"VLLM_API_KEY": "key", "GRAFANA_PASSWORD": "password"}
# `vllm serve`'s own parser, in another process because loading plugins patches vLLM.
PARSE = """
import json, sys
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

load_general_plugins()
parsed = map(make_arg_parser(FlexibleArgumentParser()).parse_args, json.loads(sys.argv[1]))
print(json.dumps([(flags.decoding, flags.decoding_config, flags.port) for flags in parsed]))
"""


@pytest.fixture(scope="module")
def services():
    return json.loads(run(*COMPOSE, env=SECRETS))["services"]


@pytest.fixture(scope="module")
def manifests():
    return run("kustomize", "build", "deploy/kubernetes")


@pytest.fixture(scope="module")
def objects(manifests):
    return {item["kind"]: item["spec"] for item in yaml.safe_load_all(manifests)}


def test_compose_mounts_exist_and_ports_stay_local(services):
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(v["source"]).is_file() for v in service["volumes"] if v["type"] == "bind")


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret):
    with pytest.raises(AssertionError, match=f"{secret} is missing a value"):
        run(*COMPOSE, env=SECRETS | {secret: ""})


def test_the_monitoring_files_point_at_the_services(services):
    def read(name):
        return yaml.safe_load((ROOT / "deploy" / name).read_text())

    def address(name):
        return f"{name}:{services[name]['ports'][0]['target']}"

    (job,) = read("prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address("server")]}]
    mounted = {Path(volume["target"]) for volume in services["prometheus"]["volumes"]}
    (rules,) = read("prometheus.yaml")["rule_files"]
    assert Path("/etc/prometheus", rules) in mounted
    (source,) = read("grafana/datasources.yaml")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    (provider,) = read("grafana/providers.yaml")["providers"]
    mounts = {Path(v["source"]).name: Path(v["target"]) for v in services["grafana"]["volumes"]}
    assert mounts["dashboard.json"].parent == Path(provider["options"]["path"])


def test_manifests_meet_the_kubernetes_schema(manifests, objects, tmp_path):
    (tmp_path / "all.yaml").write_text(manifests)
    report = run("kubernetes-validate", "--strict", tmp_path / "all.yaml")
    assert report.count(" passed ") == len(objects) == 3


def test_every_selector_finds_the_pods(objects):
    pod = objects["StatefulSet"]["template"]
    assert (
        pod["metadata"]["labels"]
        == objects["Service"]["selector"]
        == objects["StatefulSet"]["selector"]["matchLabels"]
        == objects["PodDisruptionBudget"]["selector"]["matchLabels"]
        == pod["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"]
    )


def test_images_are_tagged_with_this_release(services, objects):
    (container,) = objects["StatefulSet"]["template"]["spec"]["containers"]
    for image in (services["server"]["image"], container["image"]):
        assert image.endswith(f"eaacd-vllm:{version('eaacd-vllm')}")


def test_vllm_accepts_every_command_line(services, objects):
    (container,) = objects["StatefulSet"]["template"]["spec"]["containers"]
    (default,) = re.findall(r"^CMD (.+)", (ROOT / "Dockerfile").read_text(), re.M)
    tuned = run(*COMPOSE, env=SECRETS | {"DECODING_CONFIG": '{"eaacd_beta": 2}'})
    commands = [json.loads(default), container["args"], services["server"]["command"]]
    commands.append(json.loads(tuned)["services"]["server"]["command"])
    parsed = json.loads(run(sys.executable, "-c", PARSE, json.dumps(commands)).splitlines()[-1])
    for (decoding, config, port), beta in zip(parsed, (3, 3, 3, 2), strict=True):
        defaults = parse_server_options(decoding, config).defaults
        assert (defaults.decoding, defaults.eaacd_beta) == ("eaacd", beta)
        assert port == container["ports"][0]["containerPort"]


def test_probes_and_the_health_check_pass_on_a_real_server(objects, server):
    (container,) = objects["StatefulSet"]["template"]["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200

    (check,) = re.findall(r"^ +CMD (.+)", (ROOT / "Dockerfile").read_text(), re.M)
    run(*json.loads(check.replace("http://127.0.0.1:8000", server.url)))
