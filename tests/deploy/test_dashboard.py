"""Every query of the Grafana dashboard, against a real Prometheus that scrapes a real server."""

import copy
import math
import re

import pytest

from tests.deploy.prometheus import DASHBOARD, PANELS, RISK_PANELS, scraping
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

TOKENS = 24


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with scraping(server.url.split("//")[1], tmp_path_factory.mktemp("prometheus")) as running:
        yield running


@pytest.fixture(scope="module")
def trace(prometheus, server):
    """Of the one EAACD request that Prometheus has seen."""
    prometheus.start = prometheus.next_scrape()
    prompt = "A prompt long enough that attention has something to mask."
    server.complete(prompt, {"decoding": "plain"}, max_tokens=TOKENS // 2)
    (choice,) = server.complete(prompt, route="/v1/decoding/explain", max_tokens=TOKENS)
    prometheus.end = prometheus.next_scrape()
    return choice["trace"]


@pytest.mark.parametrize("title", [title for title in PANELS if title not in RISK_PANELS])
def test_every_query_returns_numbers(prometheus, trace, server, title):
    for target in PANELS[title]:
        values = prometheus.query(target["expr"], server.model)
        assert values and all(map(math.isfinite, values.values()))
        assert not prometheus.query(target["expr"], "another-model")


def test_panels_agree_with_the_trace(prometheus, trace):
    def panel(title):
        return prometheus.query(PANELS[title][0]["expr"])

    expected = {
        "Tokens changed by the contrast": [s["token_id"] != s["plain_token_id"] for s in trace],
        "Mean λ": [step["lambda"] for step in trace],
        "Masked positions per token": [len(step["masked_positions"]) for step in trace],
    }
    for title, values in expected.items():
        assert sum(values) > 0
        assert panel(title)["eaacd"] == pytest.approx(sum(values) / TOKENS, rel=0.01)
    assert panel("Tokens changed by the contrast")["plain"] == 0
    for title, counts in (("Requests", [1, 1]), ("Generated tokens", [TOKENS, TOKENS // 2])):
        rates = [panel(title)[method] for method in ("eaacd", "plain")]
        seconds = prometheus.end - prometheus.start
        assert [rate * seconds for rate in rates] == pytest.approx(counts, rel=0.01)


def test_skipped_tokens_are_shown_and_left_out_of_the_mean_mask(prometheus, trace, server):
    later = copy.copy(prometheus)  # from the same start, so the traced request counts too
    server.complete("Every token is skipped.", {"eaacd_min_lambda": 1}, max_tokens=3 * TOKENS)
    later.end = later.next_scrape()
    skipped, masked = (
        later.query(PANELS[title][0]["expr"])["eaacd"]
        for title in ("Tokens skipped", "Masked positions per token")
    )
    assert skipped == pytest.approx(0.75, rel=0.01)
    assert masked == pytest.approx(
        sum(len(s["masked_positions"]) for s in trace) / TOKENS, rel=0.01
    )


def test_the_model_menu_lists_the_model(prometheus, trace, server):
    (menu,) = (v for v in DASHBOARD["templating"]["list"] if v["name"] == "model")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == [server.model]


def test_the_manual_lists_every_metric(server):
    served = set(re.findall(r"^(eaacd_\w+_total)", server.http.get("/metrics").text, re.M))
    manual = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(eaacd_\w+_total)`", manual, re.M)) == served
