"""The page, as headless Chromium has it after running its script."""

import copy
import io
import math
from dataclasses import replace

import lxml.html
import pytest
from rich.console import Console

from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.explain import page, terminal
from tests.support.browser import dump_dom, measured, printed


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
    (chance,) = document.xpath("//dt[.='With a chance of']/following-sibling::dd[1]/text()")
    assert float(chance) == pytest.approx(math.exp(step["plain_token_logprob"]), rel=0.01)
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
    (said,) = document.xpath("//dt[.='Reliance']/following-sibling::dd[1]/text()")
    assert float(said.partition("×")[0]) == pytest.approx(times[3], rel=0.01)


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


def with_long_prompt(comparison):
    tokens = [f"Line{n}x\n" for n in range(max(90, len(comparison.contrasted["prompt_tokens"])))]
    return replace(comparison, contrasted=comparison.contrasted | {"prompt_tokens": tokens})


def test_a_phone_opens_at_the_headline(comparison, tmp_path):
    plain = comparison.plain | {"trace": comparison.plain["trace"] * 9}
    trace = [
        step | {"token": "word\n", "plain_token_id": step["token_id"]} for step in plain["trace"]
    ]
    trace[-1]["plain_token_id"] += 1
    late = replace(comparison, plain=plain, contrasted=comparison.contrasted | {"trace": trace})
    script = 'return [scrollY, document.getElementById("heading").textContent]'
    assert measured(page.render(late), tmp_path, script, 360, 640) == [0, f"token {len(trace) - 1}"]


def test_a_print_has_the_whole_prompt_and_panel(comparison, tmp_path):
    (path := tmp_path / "page.html").write_text(page.render(with_long_prompt(comparison)), "utf-8")
    text = " ".join(printed(path))
    assert all(f"Line{n}x" in text for n in range(90))
    assert "pushes against it" in text and "the details of one token" in text


def test_the_legend_and_the_terms_follow_the_method(comparison, with_passage):
    def explained(comparison):
        document = lxml.html.fromstring(page.render(comparison))
        text = " ".join(document.get_element_by_id(x).text_content() for x in ("legend", "terms"))
        return {word for word in ("Masked", "reliance", "λ", "KL", "green", "grey") if word in text}

    marked = replace(comparison, contrasted=comparison.contrasted | {"passage_tokens": [1, 4]})
    assert explained(marked) == {"Masked", "λ", "KL", "green", "grey"}
    assert explained(with_passage) == {"reliance", "grey"}


def test_each_sentence_has_its_reason_and_sources_in_the_page_and_the_terminal(comparison):
    passage = {"passage": 0, "id": "returns", "text": "<i>30</i> [red]days"}
    message = {"message": 2, "role": "tool", "text": "It ships."}
    entries = [
        {"unsupported": 0.97, "flagged": True, "reason": "contradicted", "conflicts": [passage]},
        {"unsupported": 0.8, "flagged": True, "reason": "unsupported"},
        {"unsupported": 0.01, "citations": [message, passage | {"id": None}]},
        {"unsupported": None, "code": True},
    ]
    usual = {"flagged": False, "reason": None, "citations": [], "conflicts": []}
    sentences = [usual | each | {"start": n, "end": n + 1} for n, each in enumerate(entries)]
    judged = replace(comparison, plain=comparison.plain | {"text": "ABCD", "sentences": sentences})
    section = lxml.html.fromstring(page.render(judged)).get_element_by_id("sentences")
    assert [span.text for span in section.find_class("flagged")] == ["A", "B"]
    terminal.show(judged, Console(file=(shown := io.StringIO()), width=400))
    for expected in (
        "97%, flagged as contradicted",
        "conflicts with [returns] <i>30</i> [red]days",
        "80%, flagged as unsupported",
        "cites [tool message 2] It ships.",
        "cites [passage 0] <i>30</i> [red]days",
        "code, not judged",
    ):
        assert expected in section.text_content() and expected in shown.getvalue()
