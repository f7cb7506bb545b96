"""The Compose file and the Kubernetes manifests, through the tools that would apply them."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from eaacd_vllm.cli.common.journal import digest
from eaacd_vllm.observers.grounding.checker.file import SHIPPED
from eaacd_vllm.observers.risk.model import RiskModel
from tests.deploy.containers import SECRETS, copy_deploy
from tests.support.tools import ROOT, run

pytestmark = pytest.mark.slow

COMPOSE = ("docker-compose", "--file", "deploy/compose.yaml", "config", "--format", "json")


@pytest.fixture(scope="module")
def services():
    return json.loads(run(*COMPOSE, env=SECRETS))["services"]


@pytest.fixture(scope="module")
def manifests():
    return run("kustomize", "build", "deploy/kubernetes")


@pytest.fixture(scope="module")
def objects(manifests):
    return {item["kind"]: item.get("spec") for item in yaml.safe_load_all(manifests)}


def test_compose_mounts_exist_and_ports_stay_local(services):
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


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
    assert report.count(" passed ") == len(objects) == 4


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


def test_the_alerts_fire_when_they_should():
    run("promtool", "test", "rules", "deploy/alerts.test.yaml")
    tested = (ROOT / "deploy/alerts.test.yaml").read_text()
    alerts = re.findall(r"- alert: (\w+)", (ROOT / "deploy/alerts.yaml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", tested))


def test_the_largest_fitted_files_fit_in_the_config_map(tmp_path):
    """A probe for DeepSeek-V3, fitted on 20,000 questions that each have a passage, and a checker.
    They are too large for the annotation in which a client-side `kubectl apply` copies them."""
    risk = RiskModel.load(ROOT / "tests/data/version2/risk.json").model_dump(mode="json")
    risk["probe"] = {"layer": 30, "weights": [-0.00123456] * 7168}
    risk["fitted_on"] = [digest(str(number)) for number in range(40_000)]
    files = {"risk.json": json.dumps(risk, indent=2), "checker.json": SHIPPED.read_text()}
    copy_deploy(tmp_path, files)
    built = yaml.safe_load_all(run("kustomize", "build", tmp_path / "deploy/kubernetes"))
    (data,) = (item["data"] for item in built if item["kind"] == "ConfigMap")
    assert files.items() <= data.items()
    assert 2**18 < sum(len(text.encode()) for text in data.values()) < 2**20
