"""What Docker or a kubelet would give the server's process, laid out in a folder."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.tools import ROOT, run

SECRETS = {"VLLM_API_KEY": "key", "GRAFANA_PASSWORD": "password"}
DOCKERFILE = (ROOT / "Dockerfile").read_text()
(WORKDIR,) = re.findall(r"^WORKDIR (\S+)", DOCKERFILE, re.M)
IMAGE_ENV = dict(re.findall(r"(\w+)=(\S+)", re.search(r"^ENV .+", DOCKERFILE, re.M)[0]))


@dataclass
class Container:
    """Its paths under /etc and /home are moved into `root`. Nothing else is changed."""

    root: Path
    args: list[str]
    env: dict[str, str]
    cache: Path  # where the volume that outlives the container is mounted

    def __post_init__(self):
        self.args = [*map(self.moved, self.args)]
        self.env = {key: self.moved(text) for key, text in (IMAGE_ENV | self.env).items() if text}
        self.cache, self.workdir = Path(self.moved(self.cache)), Path(self.moved(WORKDIR))
        self.workdir.mkdir(parents=True, exist_ok=True)

    def moved(self, text):
        return re.sub(r'(?<![^="])(?=/(etc|home)/)', str(self.root), str(text))

    def mount_point(self, target):
        path = Path(self.moved(target))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def copy_deploy(folder, fitted=None):
    """Copies deploy/ into `folder`, with these fitted files added as the guide says."""
    config = shutil.copytree(ROOT / "deploy", folder / "deploy") / "config"
    for name, text in (fitted or {}).items():
        (config / name).write_text(text)
        with open(config / "kustomization.yaml", "a") as listing:
            listing.write(f"      - {name}\n")


def from_compose(rendered, root):
    """`rendered` is what `docker compose config --format json` prints."""
    server = json.loads(rendered)["services"]["server"]
    (cache,) = (each["target"] for each in server["volumes"] if each["type"] == "volume")
    container = Container(root, server["command"], server["environment"], cache)
    for each in (each for each in server["volumes"] if each["type"] == "bind"):
        container.mount_point(each["target"]).symlink_to(each["source"])
    return container


def from_kubernetes(rendered, root, secret=None):
    """`rendered` is what `kustomize build` prints, and `secret` has the Secret's keys."""
    objects = {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(rendered)}
    (spec,) = (each["spec"] for (kind, _), each in objects.items() if kind == "StatefulSet")
    pod, (claim,) = spec["template"]["spec"], spec["volumeClaimTemplates"]
    (server,) = pod["containers"]
    env = {
        each["name"]: each.get("value")
        or (secret or {}).get(each["valueFrom"]["secretKeyRef"]["key"])
        for each in server["env"]
    }
    mounts = {each["name"]: each["mountPath"] for each in server["volumeMounts"]}
    container = Container(root, server["args"], env, mounts[claim["metadata"]["name"]])
    for volume in (volume for volume in pod["volumes"] if "configMap" in volume):
        data = objects["ConfigMap", volume["configMap"]["name"]]["data"]
        _project(data, container.mount_point(mounts[volume["name"]]))
    return container


def _project(data, folder):
    """As a kubelet does: each file is a link, through another, into a dated folder."""
    dated = folder / "..2026_01_01_00_00_00.000000001"
    dated.mkdir(parents=True)
    (folder / "..data").symlink_to(dated.name)
    for name, text in data.items():
        (dated / name).write_text(text)
        (folder / name).symlink_to(f"..data/{name}")


def compose_config(*arguments, env=None):
    return run("docker-compose", *arguments, "config", "--format", "json", env=env)
