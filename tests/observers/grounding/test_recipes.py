"""Runs each recipe of docs/reference/api.md for reading `sentences`."""

import re

import pytest

from tests.observers.grounding.asking import ANSWER, NOTICE, SHIPS, SOUND
from tests.support.plugins import ROOT

PAGE = (ROOT / "docs/reference/api.md").read_text().partition("\n## Reading sentences")[2]
SETTINGS, *RECIPES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TITLES = re.findall(r"^### With (.*)", PAGE, re.MULTILINE)
LEFT = f"{SOUND} {SHIPS}\n\n{NOTICE}"


@pytest.fixture
def run(bot, saying, monkeypatch):
    """Runs a recipe, and returns its variables."""
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # else importing it fetches prices
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def variables(title):
        names = {"URL": bot.url, "MODEL": bot.model, "KEY": "none"}
        exec(SETTINGS, names)
        names["extra"]["vllm_xargs"] |= saying(ANSWER)
        exec(RECIPES[TITLES.index(title)], names)
        return names

    return variables


@pytest.mark.parametrize("title", TITLES)
def test_a_recipe(run, title):
    found = run(title)
    assert found["text"] == LEFT
    assert [LEFT[each["start"] : each["end"]] for each in found["sentences"]] == [SOUND, "", SHIPS]


def test_a_client_that_drops_the_field_still_shows_the_notice(run, bot):
    found = run("LangChain")
    settings = {"base_url": f"{bot.url}/v1", "api_key": "none", "extra_body": found["extra"]}
    reply = found["ChatOpenAI"](model=bot.model, **settings).invoke(found["messages"])
    assert reply.content == LEFT and "'sentences'" not in repr(reply)
