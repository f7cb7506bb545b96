"""The risk panels and the drift alert, on the server's own metrics fed with chosen risks."""

import pytest
from prometheus_client import start_http_server

from eaacd_vllm.observers import metrics
from tests.deploy.prometheus import PANELS, scraping

pytestmark = pytest.mark.slow

# By model, the risk of its answers before and after, and how many come after.
TRAFFIC = {"steady": (0.3, 0.35, 300), "drifting": (0.3, 0.7, 300), "quiet": (0.3, 0.7, 20)}


def answer(model, risk, count):
    metrics.counter("declined", model, "plain").inc(count // 4)
    metrics.counter("outside_fit", model, "plain").inc(count // 10)
    sentences = {"judged": 10, "flagged": 3, "withheld": 2, "contradicted": 1, "cited": 5}
    for name, each in sentences.items():
        metrics.counter(f"{name}_sentences", model, "plain").inc(each * count)
    for _ in range(count):
        metrics.risks().labels(model, "plain").observe(risk)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Its `start` and `end` enclose the later traffic; `first` precedes the earlier."""
    exporter, _ = start_http_server(0, addr="127.0.0.1")
    target = f"127.0.0.1:{exporter.server_port}"
    with exporter, scraping(target, tmp_path_factory.mktemp("prometheus")) as running:
        for model in TRAFFIC:
            answer(model, 0, 1)  # a series must exist before it can rise
            metrics.self_check_failed().labels(model).set(model == "quiet")
        running.first = running.next_scrape()
        for model, (before, _, _) in TRAFFIC.items():
            answer(model, before, 300)
        running.start = running.next_scrape()
        for model, (_, after, count) in TRAFFIC.items():
            answer(model, after, count)
        running.end = running.next_scrape()
        exporter.shutdown()
        yield running


def test_the_panels(prometheus):
    def panel(title):
        return [prometheus.query(target["expr"], "drifting")["plain"] for target in PANELS[title]]

    assert panel("Risk") == pytest.approx([0.7, 0.655, 0.695])  # within the bucket from 0.65 to 0.7
    assert panel("Answers declined") == pytest.approx([0.25, 0.1])
    assert panel("Sentences flagged") == pytest.approx([0.3, 0.2, 0.1, 0.5])


def rule(prometheus, name):
    (group,) = prometheus.get("rules")["groups"]
    return next(rule["query"] for rule in group["rules"] if rule["name"] == name)


def test_an_alert_fires_for_a_failed_self_check(prometheus):
    query = rule(prometheus, "EaacdSelfCheckFailed")
    (row,) = prometheus.get("query", query=query, time=prometheus.end)["result"]
    assert row["metric"]["model_name"] == "quiet"


def test_the_alert_fires_for_drift_and_not_for_a_few_answers(prometheus):
    now = round(1000 * (prometheus.end - prometheus.start))
    past = round(1000 * (prometheus.start - prometheus.first))
    query = rule(prometheus, "EaacdRiskDrift").replace("offset 1h", f"offset {now}ms")
    query = query.replace("[1h]", f"[{now + 1}ms]").replace("[1w]", f"[{past + 1}ms]")
    (row,) = prometheus.get("query", query=query, time=prometheus.end)["result"]
    assert row["metric"] == {"model_name": "drifting", "method": "plain"}
    assert float(row["value"][1]) == pytest.approx(0.4, abs=0.01)
