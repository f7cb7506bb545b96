"""Faults planted in a captured method must stop the start, or the rehearsal would prove nothing."""

import json

import pytest


@pytest.fixture(scope="module")
def endings(planting):
    process, log = planting
    assert process.wait() == 0, log.read_text()[-4000:]
    return json.loads(log.read_text().partition("ENDINGS")[2].splitlines()[0])


def test_a_host_read_fails_the_capture(endings):
    assert "_local_scalar_dense.default is not permitted" in endings["host read"]


@pytest.mark.parametrize("fault", ["baked-in value", "stale pointer"])
def test_the_self_check_refuses_to_serve(endings, fault):
    assert "self-check 'graphs' failed" in endings[fault]
    assert "--enforce-eager" in endings[fault]
