"""The panels of risks and flags, on the server's own metrics fed with chosen risks."""

import pytest
from prometheus_client import start_http_server

from eaacd_vllm.observers import metrics
from tests.deploy.prometheus import PANELS, scraping

pytestmark = pytest.mark.slow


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
    """Its `start` and `end` enclose 300 answers with a risk of 0.7."""
    exporter, _ = start_http_server(0, addr="127.0.0.1")
    target = f"127.0.0.1:{exporter.server_port}"
    with exporter, scraping(target, tmp_path_factory.mktemp("prometheus")) as running:
        answer("watched", 0.3, 300)  # a series must exist before it can rise
        running.start = running.next_scrape()
        answer("watched", 0.7, 300)
        running.end = running.next_scrape()
        exporter.shutdown()
        yield running


def test_the_panels(prometheus):
    def panel(title):
        return [prometheus.query(target["expr"], "watched")["plain"] for target in PANELS[title]]

    assert panel("Risk") == pytest.approx([0.7, 0.655, 0.695])  # within the bucket from 0.65 to 0.7
    assert panel("Answers declined") == pytest.approx([0.25, 0.1])
    assert panel("Sentences flagged") == pytest.approx([0.3, 0.2, 0.1, 0.5])
