"""Requests that release 0.1.0 answered get the same replies, log-probabilities included.

They were recorded on the tiny Qwen of the `server` fixture, without nulls, ids, times and the
wording of errors.
"""

import json

import pytest

from tests.compatibility.test_files import RECORDED, assert_holds, read

EXCHANGES = [json.loads(line) for line in (RECORDED / "requests.jsonl").read_text().splitlines()]
# A part of the prompt's tokens on /v1/messages, by what earlier requests left in the cache.
CACHED = {"input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"}


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange["name"])
def test_a_request_gets_the_same_reply(server, exchange):
    response = server.post(exchange["route"], **exchange["request"])
    assert response.status_code == exchange["status"], response.text
    assert_holds(response.json(), exchange["reply"], ignore=CACHED)


def test_the_server_keeps_its_description_and_its_metrics(server):
    recorded = read(RECORDED / "server.json")
    described = server.http.get("/v1/decoding").json()
    described["methods"].remove("cad")  # the recorded server was not asked to offer it
    assert_holds(described, recorded["decoding"])
    exposed = server.http.get("/metrics").text
    assert [name for name in recorded["metrics"] if f"\n{name}{{" not in exposed] == []
