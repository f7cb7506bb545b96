"""Runs each recipe of docs/reference/api.md for a risk, and checks what it says of each client."""

import re

import openai
import pydantic
import pytest

from tests.support.plugins import ROOT
from tests.support.risk import AGREEMENT

MANUAL = (ROOT / "docs/reference/api.md").read_text()
PAGE = MANUAL[MANUAL.index("## Reading a risk") : MANUAL.index("## Reading sentences")]
SECTIONS = re.findall(r"^#+ ([^\n]+)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)
(_, SETTINGS), (_, OPENAI), *RECIPES = SECTIONS
ANSWER = '{"days": 30}'


@pytest.fixture
def run(bot, saying, monkeypatch):
    """Runs a recipe, and returns its variables."""
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # else importing it fetches prices
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def variables(title, declined):
        names = {}
        exec(SETTINGS, names)
        names |= {"URL": bot.url, "MODEL": bot.model}
        names["OPTIONS"] |= saying(ANSWER) | {"risk_threshold": 0 if declined else 1}
        exec(OPENAI + dict(RECIPES)[title], names)
        return names

    return variables


@pytest.mark.parametrize("declined", [False, True], ids=["given", "declined"])
@pytest.mark.parametrize("title", dict(RECIPES))
def test_a_recipe(run, bot, title, declined):
    found = run(title, declined)
    body = {"messages": found["messages"], "temperature": 0, "vllm_xargs": found["OPTIONS"]}
    if "Refund" in found:  # a grammar changes the served probabilities, which are a feature
        body["structured_outputs"] = {"json": found["Refund"].model_json_schema()}
        assert found["refund"] == (None if declined else found["Refund"](days=30))
    (choice,) = bot.post("/v1/chat/completions", **body).json()["choices"]
    assert (found["text"], found["declined"]) == ("I don't know." if declined else ANSWER, declined)
    assert found["risk"] == pytest.approx(choice["risk"], abs=AGREEMENT)


def test_the_openai_helpers_that_raise_on_a_decline(run):
    found = run("`.parse()`", declined=True)
    client, messages, ask, schema = (found[k] for k in ("client", "messages", "ask", "Refund"))
    with pytest.raises(openai.ContentFilterFinishReasonError):
        client.chat.completions.parse(messages=messages, response_format=schema, **ask)
    with (
        pytest.raises(openai.ContentFilterFinishReasonError),
        client.chat.completions.stream(messages=messages, response_format=schema, **ask) as stream,
    ):
        stream.get_final_completion()
    with pytest.raises(pydantic.ValidationError):
        client.responses.parse(input=messages, text_format=schema, store=False, **ask)
    raw = client.responses.with_raw_response.parse(input=messages, text_format=schema, **ask)
    assert raw.http_response.json()["incomplete_details"] == {"reason": "content_filter"}
    with (
        pytest.raises(RuntimeError, match="response.completed"),
        client.responses.stream(input=messages, store=False, **ask) as stream,
    ):
        stream.get_final_response()


def test_the_clients_that_drop_the_risk(run):
    assert getattr(run("`anthropic`", declined=True)["message"], "risk", None) is None
    found = run("LangChain", declined=True)
    stock = found["ChatOpenAI"](base_url=f"{found['URL']}/v1", api_key="none", **found["ask"])
    assert "'risk'" not in repr(stock.invoke(found["messages"]))
