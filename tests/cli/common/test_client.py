import itertools
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.errors import UserError


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/completions"])
def test_urls_as_people_paste_them(server, suffix):
    with Client(server.url.removeprefix("http://") + suffix) as client:
        assert "eaacd" in client.info.methods


def test_the_servers_own_message_is_passed_on(client):
    with pytest.raises(UserError, match="answered 400: .*eaacd_beta"):
        client.complete(prompt="x", vllm_xargs={"eaacd_beta": -1})


def test_no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="No answer from .* Is the server up"):
            Client(f"127.0.0.1:{reserved.getsockname()[1]}").tokenize("x")


@pytest.fixture
def gateway(client):
    """The test server behind a proxy that wants a key, forwards only the list of models, and
    drops its first connection."""
    connections = itertools.count()
    models = json.dumps(client.request("GET", "/v1/models")).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not next(connections):
                return
            known = 200 if self.path == "/v1/models" else 404
            self.send_response(known if self.headers["Authorization"] == "Bearer right" else 401)
            self.end_headers()
            self.wfile.write(models)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_the_key_comes_from_the_flag_or_the_environment(gateway, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    assert Client(gateway).info.max_model_len > 0
    with pytest.raises(UserError, match="wants a valid API key") as error:
        Client(gateway, "secret").tokenize("x")
    assert "secret" not in str(error.value)


def test_a_key_for_openai_is_never_sent(gateway, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "right")  # the gateway would accept it
    with pytest.raises(UserError, match="wants a valid API key"):
        Client(gateway).require("plain")


def test_without_the_decoding_route_only_plain_is_trusted(gateway):
    client = Client(gateway, "right")
    client.require("plain")
    with pytest.raises(UserError, match="offers plain, not eaacd"):
        client.require("eaacd")


def test_printable_spells_out_control_characters():
    assert printable("é\x1b[2J\u202e\n") == "é\\x1b[2J\\u202e\n"
