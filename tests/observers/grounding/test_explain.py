"""`eaacd explain` on a server that judges sentences."""

import json

import lxml.html

from eaacd_vllm.cli.common.client import Client
from tests.observers.grounding.asking import SHIPPING
from tests.support.command import run


def test_flags_and_citations_are_shown_in_the_terminal_and_on_the_page(
    bot, saying, capsys, tmp_path, monkeypatch
):
    def scripted(self, explain=Client.explain, **body):
        body["vllm_xargs"] |= saying("We ship on Monday. <b>77</b> [red]quid.")
        return explain(self, **body)

    monkeypatch.setattr(Client, "explain", scripted)
    monkeypatch.setenv("COLUMNS", "200")
    page, options = tmp_path / "page.html", json.dumps({"grounding_threshold": 0.4})
    flags = ("--url", bot.url, "--chat", "--html", page, "--options", options)
    printed = run(capsys, "explain", "When?", "--passage", SHIPPING, *flags).out
    assert printed.count("%, flagged") == printed.count(f"cites [passage 0] {SHIPPING}") == 2
    section = lxml.html.fromstring(page.read_text()).get_element_by_id("sentences")
    assert [span.text for span in section.find_class("flagged")] == ["<b>77</b> [red]quid."] * 2
    assert [cited.text for cited in section.iter("q")] == [f"cites [passage 0] {SHIPPING}"] * 2
