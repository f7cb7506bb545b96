"""Requests that a release answered get the same replies, log-probabilities included."""

import pytest

from tests.support.recordings import DATA, assert_holds, assert_replays, exchanges, read

pytestmark = pytest.mark.older

EXCHANGES = exchanges("version1/requests.jsonl") + exchanges("version2/requests.jsonl")


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange["name"])
def test_a_request_gets_the_same_reply(server, exchange):
    assert_replays(server, exchange)


def test_the_server_keeps_its_description_and_its_metrics(server):
    recorded = read(DATA / "version1/server.json")
    described = server.http.get("/v1/decoding").json()
    described["methods"].remove("cad")  # the recorded server was not asked to offer it
    assert_holds(described, recorded["decoding"])
    assert "dense" in described["cd_amateur"]
    exposed = server.http.get("/metrics").text
    assert [name for name in recorded["metrics"] if f"\n{name}{{" not in exposed] == []
