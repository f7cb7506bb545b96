"""`eaacd audit` from a log to a rate, a gate and a configuration."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from eaacd_vllm.options import parse_server_options
from tests.cli.audit.chats import DATA, INVENTED, SHIPS, chat, chats
from tests.support.browser import dump_dom, measured


def test_it_shows_what_it_read_and_what_to_do_next(audit, out):
    printed = audit([chat(f"{SHIPS} {INVENTED}")], "--show-flags").out
    assert re.search(rf"source +system message: {SHIPS}\n +question +When\?\n +reply +We", printed)
    assert "Mark 1 of the 1 replies to learn" in printed and "Serve it" not in printed
    assert re.search(r"<pre>eaacd audit \S+log.jsonl --output \S+ .*--mark</pre>", out.page)
    (row,) = out.rows
    assert (row["flagged sentences"], row["citations"]) == (INVENTED, SHIPS)


def test_a_picks_flags_and_rank_stay_hidden_until_it_is_marked(audit, out):
    def judged():
        cells = ("flagged sentences", "citations", "withhold would", "score")
        return [row["question"] for row in out.rows if any(row[name] for name in cells)]

    def on_the_page():
        return re.findall(r"(?s)<article class=.picked.*?</article>", out.page)

    audit(log := chats(40), "--picks", 10)
    picks = [*out.weights]
    assert len(judged()) == 30 and not set(picks) & set(judged())
    assert not any(re.search("<mark>|<sup>|score", each) for each in on_the_page())
    assert [re.search(r"When does .*\?", each)[0] for each in on_the_page()] == picks
    assert out.page.count(f"<mark>{INVENTED}") == sum("77" in x["reply"] for x in out.rows[10:])

    out.save([out.rows[0] | {"your mark": "supported"}])
    audit(log)
    assert set(picks) & set(judged()) == {picks[0]}
    assert [picks[0] in each for each in on_the_page() if "score" in each] == [True]


def test_from_flags_to_a_rate_a_gate_and_a_configuration(audit, refused, out, tiny_checker):
    flags = "--passage-tag", "doc", "--grounding-roles", "system,user"
    audit(log := chats(160), *flags)
    assert out.results["made_up"] is None
    assert "Mark the 50 picks" in refused(log, *flags, "--max-made-up", "30%")
    assert sum(out.weights.values()) == pytest.approx(160, abs=0.3)
    journal = (out.path / "journal.jsonl").read_text()

    out.mark(encoding="cp1252", delimiter=";")
    printed, rate = audit(log, *flags, "--max-made-up", "40%").out, out.results["made_up"]
    assert rate["low"] < 0.25 < rate["high"] and rate["value"] == pytest.approx(0.25, abs=0.05)
    assert "Passed --max-made-up 40%" in printed
    first, methods, flag, config = shlex.split(re.search("Serve it with (.*)", printed)[1])
    assert (first, flag) == ("--decoding", "--decoding-config")
    server = parse_server_options(methods, config)
    assert server.startup.grounding_checker == tiny_checker
    assert (server.defaults.passage_tag, server.defaults.grounding_roles) == flags[1::2]
    assert server.defaults.grounding_threshold == 0.5
    with pytest.raises(SystemExit, match="1"):
        audit(log, *flags, "--max-made-up", "10%")
    assert out.results["made_up"] == rate
    assert (out.path / "journal.jsonl").read_text() == journal


def test_replies_with_no_source_are_in_the_rate(audit, out):
    log = DATA / "logs/gate-empty-retrieval.jsonl"
    audit(log, "--passage-tag", "doc")
    out.mark(is_made_up=lambda row: "24 month" not in row["what the bot was given"])
    with pytest.raises(SystemExit, match="1"):
        audit(log, "--passage-tag", "doc", "--max-made-up", "5%")
    assert out.results["made_up"] == {"value": 0.75, "low": 0.75, "high": 0.75}


def test_a_reply_that_cannot_be_judged_is_picked_and_marked_like_any_other(audit, out):
    cut = chat(INVENTED, source="We (litellm_truncated skipped 9 chars)")
    many = chat(INVENTED) | {"documents": [f"Page {n}." for n in range(5000)]}
    log = [chat(SHIPS), chat(SHIPS, source=None), cut, many]
    log.append({"request": chat(SHIPS), "response": None})
    printed = audit(log)
    assert "1 not judged, but in the rate: the log holds only a part" in printed.out
    assert "1 rows hold no reply" in printed.err and "1 replies have no source" in printed.err
    assert sum("up to 4,096 sources" in row["not judged because"] for row in out.rows) == 1
    out.mark()
    assert "2 of the 4 replies make a claim" in audit(log).out


def test_too_few_marks_decide_no_gate_and_the_advice_does(audit, refused, out):
    log = [chat(SHIPS, f"Order {n}?") for n in range(150)]
    audit(log, "--picks", 10)
    out.mark()
    message = refused(log, "--max-made-up", "5%")
    assert "10 marks cannot decide" in message and out.results["passed"] is None
    audit(log, "--picks", re.search(r"add --picks (\d+)", message)[1])
    out.mark()
    assert "Passed" in audit(log, "--max-made-up", "5%").out
    assert out.results["marked"] <= 100


def test_it_says_what_each_mode_would_have_done(audit, out):
    """The flag on the third reply is on a sound sentence, so withhold leaves its invention."""
    replies = [SHIPS, INVENTED, "We ship in 7 days. It is free.", "It is free."]
    log = [chat(reply, source=f"{SHIPS} We ship in 7 days.") for reply in replies]
    audit(log, "--show-flags")
    done = {row["reply"]: row["withhold would"] for row in out.rows}
    assert [done[reply] for reply in replies] == ["deliver", "decline", "shorten", "deliver"]
    out.mark(is_made_up=lambda row: row["reply"] != SHIPS)
    printed = audit(log).out
    assert "shortened 1 of the replies and declined 1; decline would have declined 2" in printed
    assert "decline stops 2 of 3 marked; withhold mends between 1 and 2 of 3 marked" in printed
    assert "either mode changes 0 of 1 marked" in printed


def test_withhold_declines_where_only_a_greeting_would_be_left(audit, out, tiny_checker, tmp_path):
    fitted = json.loads(Path(tiny_checker).read_text())
    fitted["head"]["makes_claim"] = fitted["head"]["unsupported"]
    (checker := tmp_path / "checker.json").write_text(json.dumps(fitted))
    audit([chat(f"Hello! {INVENTED}")], "--checker", checker, "--show-flags")
    assert out.rows[0]["withhold would"] == "decline"


def test_prose_in_a_fence_is_judged_and_code_is_not(audit, out):
    log = [chat(f"```{label}\n{INVENTED}\n```") for label in ("markdown", "python")]
    audit(log, "--show-flags")
    flagged = {row["reply"].split()[0]: row["flagged sentences"] for row in out.rows}
    assert flagged == {"```markdown": INVENTED, "```python": ""}


def test_the_sources_are_shown_however_long_the_chat(audit, out):
    turns = [{"role": "user", "content": "Hello? " * 6000}, {"role": "tool", "content": SHIPS}]
    audit([{"messages": [*turns, *chat("Soon.", source=None)["messages"]]}])
    assert SHIPS in out.rows[0]["what the bot was given"] and SHIPS in out.page


def test_logged_text_stays_text_in_the_page_the_sheet_and_the_terminal(audit, out, tmp_path):
    text = "=1+77</mark><img src=x><script>alert()</script>"
    row = {"id": text, "question": text, "context": f"\x1b[2J{text}", "reply": text}
    printed = audit([row], "--show-flags")
    assert "\x1b" not in printed.out
    document = dump_dom(out.path / "report.html")
    assert not document.xpath("//script | //img")
    assert [mark.text for mark in document.xpath("//article//mark")] == [text]
    (row,) = out.rows
    assert {row[name] for name in ("id", "question", "reply", "flagged sentences")} == {f"'{text}"}
    assert measured(out.page, tmp_path, "return document.body.scrollWidth <= innerWidth", 360, 640)


def test_the_numbers_of_citations_run_from_one_and_have_a_legend(audit, out):
    audit([chat(f"{INVENTED} {SHIPS} {INVENTED} We ship.")], "--show-flags")
    notes = re.findall(r"<sup>(\d)</sup>", out.page.partition("<article")[2])
    assert notes == ["1", "2", "1", "2"] and 'id="legend"' in out.page


@pytest.mark.parametrize(
    ("log", "flags", "cause"),
    [
        (
            DATA / "logs/llamaindex-untagged.jsonl",
            [],
            "--grounding-roles system,developer,tool,user",
        ),
        (DATA / "logs/openwebui-template-log.jsonl", [], "--passage-tag source"),
        ([{"question": "q", "Bot said": "a"}], [], "--column reply='Bot said'"),
        ([{"custom_id": "a", "body": chat("")}], [], "has the fields custom_id, body"),
        ([{"input": {"ask": "q"}, "output": "a"}], [], "--column question=input.FIELD"),
        ([{"messages": []}], [], "holds no rows"),
        ([chat(SHIPS)], ["--passage-tag", "<doc>"], "a tag's name alone"),
        ([chat(SHIPS)], ["--url", "127.0.0.1:1"], "leave out --checker"),
    ],
)
def test_a_log_that_gives_nothing_says_why_before_any_work(refused, out, log, flags, cause):
    assert cause in refused(log, *flags)
    assert not out.path.exists()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llamaindex-untagged.jsonl", ["--grounding-roles", "system,developer,tool,user"]),
        ("openwebui-template-log.jsonl", ["--passage-tag", "source"]),
    ],
)
def test_the_flag_that_a_refusal_names_helps(audit, out, name, flags):
    audit(DATA / "logs" / name, *flags, "--show-flags")
    assert "Kettles have a 24 month warranty." in out.rows[0]["citations"]


def test_it_starts_without_the_heavy_packages():
    code = "import sys, json, eaacd_vllm.cli.audit.command; print(json.dumps([*sys.modules]))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"vllm", "torch", "transformers", "scipy", "uvicorn"} & set(loaded)
