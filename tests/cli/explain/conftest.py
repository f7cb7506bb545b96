import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.explain.comparison import compare

# Markup for a browser, for rich and for a terminal, and characters of several bytes.
PROMPT = "</script><img src=x onerror=document.body.remove()> [bold]b[/x] \x1b[2J\u202e naïve 😀"


@pytest.fixture(scope="session")
def comparison(server):
    with Client(server.url) as client:
        return compare(
            client, PROMPT, chat=False, method="eaacd", options={"eaacd_beta": 2}, max_tokens=24
        )


@pytest.fixture(scope="session")
def with_passage(server):
    options = {"passage": PROMPT[9:-2], "cad_alpha": 2}
    with Client(server.url) as client:
        return compare(client, PROMPT, chat=False, method="cad", options=options, max_tokens=24)


@pytest.fixture
def hostile_text():
    return PROMPT
