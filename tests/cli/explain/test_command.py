import copy
import io
import math

import pytest
from rich.console import Console

from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.explain import terminal
from eaacd_vllm.cli.explain.comparison import reliance
from tests.support.command import refusal_of, run


@pytest.fixture
def explain(server, capsys):
    command = ("explain", "--url", server.url, "--max-tokens", 6)
    return lambda *arguments: run(capsys, *command, *arguments).out


def shown(comparison):
    console = Console(file=io.StringIO(), width=400)
    terminal.show(comparison, console)
    return console.file.getvalue()


def test_each_side_is_what_the_server_answers(comparison, server, hostile_text):
    sides = (comparison.plain, {"decoding": "plain"}), (comparison.contrasted, {"eaacd_beta": 2})
    for choice, xargs in sides:
        (expected,) = server.complete(hostile_text, xargs, max_tokens=24, ignore_eos=False)
        assert [step["token_id"] for step in choice["trace"]] == expected["token_ids"]
    assert comparison.plain["token_ids"] != comparison.contrasted["token_ids"]


def test_characters_split_over_tokens_are_whole_again(comparison, hostile_text):
    tokens = comparison.contrasted["prompt_tokens"]
    assert "".join(tokens) == hostile_text
    assert len(tokens) == len(hostile_text.encode())  # still one entry a position


def test_changed_tokens_are_marked_without_colour(comparison):
    trace, output = comparison.contrasted["trace"], shown(comparison)
    changed = [step for step in trace if step["token_id"] != step["plain_token_id"]]
    assert 0 < len(changed) == output.count("⟦") < len(trace)
    assert f"eaacd changed {len(changed)} of {len(trace)} tokens" in output
    assert all(f"⟦{printable(step['token'])}".split("\n")[0] in output for step in changed)


def test_a_models_text_cannot_drive_the_terminal(comparison, hostile_text):
    comparison = copy.deepcopy(comparison)
    comparison.plain["trace"][0]["token"] = hostile_text
    for step in comparison.contrasted["trace"]:
        step["plain_token"] = hostile_text
    output = shown(comparison)
    assert r"[bold]b[/x] \x1b[2J\u202e naïve 😀" in output
    assert "\x1b" not in output and "\u202e" not in output


def test_risk_is_shown_where_the_server_gives_one(comparison):
    comparison = copy.deepcopy(comparison)
    comparison.contrasted.update(risk=0.912, abstain=True)
    assert "risk 91%: abstain" in shown(comparison)


def test_chat_and_another_method(explain, tmp_path):
    output = explain("Hello", "--chat", "--method", "dola", "--html", tmp_path / "page.html")
    assert "dola changed" in output
    assert '<span class="token">u</span><span class="token">s</span>' in (
        tmp_path / "page.html"
    ).read_text(encoding="utf-8")


def test_reliance_on_the_passage_is_listed_without_colour(with_passage):
    step = max(with_passage.contrasted["trace"], key=reliance)
    row = [f"{math.exp(step[key]):.3f}" for key in ("plain_logprob", "logprob_without_passage")]
    assert " ".join([*row, f"{reliance(step):.1f}"]) in " ".join(shown(with_passage).split())


def test_a_passage_goes_before_a_prompt_that_lacks_it(explain, tmp_path):
    (tmp_path / "passage.txt").write_bytes("\ufeffThe tower\r\nis tall.\r\n".encode())
    output = explain("How tall?", "--passage", f"@{tmp_path}/passage.txt")
    assert "cad changed" in output and "reliance" in output
    assert output == explain("The tower\nis tall.\n\nHow tall?", "--passage", "The tower\nis tall.")


def test_a_prompt_from_a_windows_file(explain, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfQ: Why?\r\nA:\r\n")))
    assert explain("-") == explain("Q: Why?\nA:")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([""], "prompt is empty"),
        (["a", "--max-tokens", 0], "--max-tokens"),
        (["a", "--max-tokens", 5000], "1024"),
        (["a", "--options", "beta=2"], "--options must be a JSON object"),
        (["a", "--options", '{"beta": 2}'], "Unknown option 'beta'"),
        (["a", "--options", '{"eaacd_groups": 60}'], "max_groups"),
        (["a", "--method", "cad"], "needs a passage"),
        (["a", "--passage", " "], "--passage is empty"),
        (["a", "--passage", "@no/such/file"], "Cannot read no/such/file"),
        (["a", "--html", "no/such/folder/page.html"], "folder that exists"),
    ],
)
def test_refuses_bad_input(explain, capsys, arguments, message):
    assert message in refusal_of(explain, capsys)(*arguments)
