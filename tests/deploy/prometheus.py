"""A real Prometheus, with the configuration in `deploy/`."""

import contextlib
import json
import shutil
import subprocess
import time

import httpx
import pytest
import yaml

from tests.support.server import free_port
from tests.support.tools import ROOT, tool

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text(encoding="utf-8"))
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
RISK_PANELS = ("Risk", "Answers declined", "Sentences flagged")


class Prometheus:
    def __init__(self, http):
        self.http = http

    def get(self, route, **parameters):
        return (
            self.http.get(f"/api/v1/{route}", params=parameters).raise_for_status().json()["data"]
        )

    def query(self, expression, model=".*"):
        """Values by method between two scrapes, so that Prometheus has nothing to extrapolate."""
        window = f"{round(1000 * (self.end - self.start)) + 1}ms"
        expression = expression.replace("$model", model).replace("$__rate_interval", window)
        rows = self.get("query", query=expression, time=self.end)["result"]
        return {row["metric"].get("method"): float(row["value"][1]) for row in rows}

    def next_scrape(self):
        """The time of a successful scrape that began after this call."""
        now = time.time()
        while time.time() < now + 90:
            with contextlib.suppress(httpx.HTTPError):
                if rows := self.get("query", query=f"timestamp(up) > {now} and up == 1")["result"]:
                    return float(rows[0]["value"][1])
            time.sleep(0.5)
        pytest.fail("Prometheus did not scrape the server")


@contextlib.contextmanager
def scraping(target, folder):
    shutil.copy(ROOT / "deploy/alerts.yaml", folder)
    config = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "3s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    with (
        subprocess.Popen(
            [tool("prometheus"), f"--web.listen-address={address}"], cwd=folder
        ) as run,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        try:
            yield Prometheus(http)
        finally:
            run.kill()
