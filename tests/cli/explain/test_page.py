"""The page, as headless Chromium has it after running its script."""

import copy
import math

import pytest

from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.explain import page
from tests.support.browser import dump_dom, measured


@pytest.fixture
def browse(tmp_path):
    def load(comparison, fragment=""):
        path = tmp_path / "page.html"
        path.write_text(page.render(comparison), encoding="utf-8")
        return dump_dom(path, fragment)

    return load


def test_a_token_reveals_its_groups_and_masked_context(browse, comparison):
    trace = comparison.contrasted["trace"]
    index, step = max(enumerate(trace), key=lambda s: max(s[1]["masked_positions"], default=0))
    assert step["masked_positions"][-1] >= len(comparison.contrasted["prompt_tokens"])
    document = browse(comparison, f"#{index}")

    tokens = document.find_class("token")
    masked = [position for position, token in enumerate(tokens) if "masked" in token.classes]
    assert masked == step["masked_positions"]
    rows = document.xpath("//table[@id='groups' and not(@hidden)]/tbody/tr")
    assert [[int(chip.text) for chip in row.iter("i")] for row in rows] == [
        step["high_group"],
        *step["low_groups"],
    ]
    assert [float(row[2].text) for row in rows] == pytest.approx(step["reliability"], abs=1e-3)
    assert [float(row[3].text) for row in rows[1:]] == pytest.approx(step["penalties"], rel=0.01)
    assert ["changed" in token.classes for token in tokens[-len(trace) :]] == [
        step["token_id"] != step["plain_token_id"] for step in trace
    ]


def test_tokens_are_shaded_by_their_reliance_on_the_passage(browse, with_passage, hostile_text):
    trace = with_passage.contrasted["trace"]
    times = [math.exp(step["plain_logprob"] - step["logprob_without_passage"]) for step in trace]
    document = browse(with_passage, "#3")

    shades = [int(shade) for shade in document.xpath("//*[@id='answer']//@data-shade")]
    assert shades == [(ratio >= 2) + (ratio >= 10) + (ratio >= 100) for ratio in times]
    assert len(set(shades)) > 1
    passage = document.get_element_by_id("prompt").find_class("passage")
    assert "".join(token.text or "" for token in passage) == printable(hostile_text[9:-2])
    (shown,) = document.xpath("//dt[.='Reliance']/following-sibling::dd[1]/text()")
    assert float(shown.partition("×")[0]) == pytest.approx(times[3], rel=0.01)


def test_text_stays_text_and_nothing_is_loaded(browse, comparison, hostile_text):
    comparison = copy.deepcopy(comparison)
    comparison.contrasted["prompt_tokens"][0] = hostile_text
    for choice in (comparison.plain, comparison.contrasted):
        choice["trace"][0].update(token=hostile_text, plain_token=hostile_text)
    document = browse(comparison, "#0")

    assert not document.xpath("//img | //*[@src or @href]")
    for part in ("prompt", "plain", "answer", "facts"):
        assert printable(hostile_text) in document.get_element_by_id(part).text_content()


@pytest.mark.parametrize("screen", [(1280, 700), (900, 600), (360, 640)], ids=str)
@pytest.mark.parametrize("name", ["comparison", "with_passage"], ids=["eaacd", "cad"])
def test_the_first_change_shows_in_both_answers_and_stays_in_view(request, tmp_path, name, screen):
    script = """
        const fill = (node) => getComputedStyle(node).backgroundColor;
        const legend = document.querySelector("#legend .changed");
        const seen = (node) => {
          const box = node.getClientRects()[0];
          return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === node;
        };
        return ["#plain", "#answer"].map((side) => document.querySelector(`${side} .first-change`))
          .map((node) => [node.textContent, fill(node) === fill(legend), seen(node)]);"""
    comparison = request.getfixturevalue(name)
    traces = comparison.plain["trace"], comparison.contrasted["trace"]
    first = next(
        pair for pair in zip(*traces, strict=False) if len({s["token_id"] for s in pair}) > 1
    )
    expected = [[printable(step["token"]), True, True] for step in first]
    assert measured(page.render(comparison), tmp_path, script, *screen) == expected
