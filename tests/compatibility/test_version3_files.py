"""Granite's grounding file and its configuration, as bed3fe6 shipped them."""

import json

import pytest

from eaacd_vllm.observers.grounding.observer import Grounding
from eaacd_vllm.options import parse_server_options
from tests.support.recordings import DATA

pytestmark = pytest.mark.older


def test_the_configuration_opens_and_its_probe_is_whole(monkeypatch):
    monkeypatch.chdir(DATA / "version3")
    server = parse_server_options("eaacd", "config.json")
    assert (server.switches, server.defaults.grounding_threshold) == (["grounding"], 0.6)
    _, probe = Grounding.load(server)
    with open(server.startup.grounding_model) as stored:
        assert probe == json.load(stored)
