"""`eaacd audit`, on a bot whose replies with a new number are flagged."""

import json
import re
import shlex

import pytest

from eaacd_vllm.options import parse_server_options
from tests.observers.grounding.asking import ANSWER, INVENTED, MESSAGES, SHIPPING, SHIPS, SOUND
from tests.support.browser import dump_dom, measured
from tests.support.command import refusal_of, run
from tests.support.sheets import save, sheet

WHEN = {"role": "user", "content": "When?"}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def audit(bot, capsys, tmp_path):
    def command(rows, *flags):
        (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return run(capsys, "audit", log, "--url", bot.url, "--output", tmp_path / "out", *flags)

    return command


@pytest.fixture
def results(tmp_path):
    return lambda: json.loads((tmp_path / "out/results.json").read_text())


COMPLETION = {"choices": [{"message": said(f"{SHIPS} {INVENTED}")}]}
REPLY = COMPLETION["choices"][0]["message"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*MESSAGES, REPLY]},
        {"request": {"model": "gpt", "messages": MESSAGES, "stream": True}, "response": COMPLETION},
        {"request": json.dumps({"messages": MESSAGES}), "response": json.dumps(COMPLETION)},
        {"messages": [m | {"role": f" {m['role'].title()}"} for m in [*MESSAGES, REPLY]]},
        {"messages": [*MESSAGES, REPLY | {"role": "ai"}]},
        {"body": {"messages": MESSAGES}, "response": {"status_code": 200, "body": COMPLETION}},
        {"messages": [WHEN], "response": REPLY["content"], "contexts": [SHIPPING]},
        {"messages": [WHEN, REPLY], "documents": [{"title": "Post", "text": SHIPPING}]},
        {"question": "When?", "passages": str([SHIPPING, "Other."]), "reply": REPLY["content"]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "When?"}, {"type": "image"}]},
                {"role": "assistant", "content": None, "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "1", "content": SHIPPING},
                REPLY,
            ]
        },
    ],
    ids=["chat", "pair", "strings", "cased", "ai", "batch", "column", "docs", "table", "tool"],
)
def test_every_layout_gives_the_same_reply(audit, tmp_path, row):
    audit([row])
    (line,) = sheet(tmp_path / "out")
    assert (line["flagged sentences"], line["citations"]) == (INVENTED, SHIPPING)


def test_each_turn_is_judged_once_and_the_worst_comes_first(audit, tmp_path):
    first = [*MESSAGES, said(SOUND)]
    audit([{"id": "a", "messages": first}, {"id": "b", "messages": [*first, WHEN, said(ANSWER)]}])
    assert [row["id"] for row in sheet(tmp_path / "out")] == ["b, reply 2", "a"]


def test_rows_that_cannot_be_judged_are_counted_and_listed(audit, results, tmp_path):
    chats = [[*MESSAGES, said(SOUND)], [WHEN, said(SOUND)], [*MESSAGES, said("a" * 2000)], [WHEN]]
    printed = audit([{"messages": chat} for chat in chats]).out
    causes = ["it has no passage", "it is too long for the server", "it has no reply with text"]
    assert results()["not_judged"] == dict.fromkeys(causes, 1)
    assert [row["not judged because"] for row in sheet(tmp_path / "out")] == ["", *causes]
    assert all(f"1 not judged: {cause}" in printed for cause in causes)
    assert "line 3: it is too long" in (tmp_path / "out/report.html").read_text()


def test_from_flags_to_a_rate_a_threshold_and_a_gate(audit, results, bot, tmp_path, capsys):
    """A quarter of the replies are made up, and the flags find just those."""
    texts = [f"{INVENTED if n % 4 == 0 else SHIPS} {'x' * (1 + n)}" for n in range(160)]
    log, out = [{"messages": [*MESSAGES, said(text)]} for text in texts], tmp_path / "out"
    generated = bot.metric("eaacd_tokens_total")
    assert "is not the rate" in audit(log).out and results()["made_up"] is None
    assert "needs the marks of 50" in refusal_of(audit, capsys)(log, "--max-made-up", "30%")
    journal, rows = (out / "journal.jsonl").read_text(), sheet(out)
    assert sum(float(row["weight"] or 0) for row in rows) == pytest.approx(160, abs=0.3)

    for row in rows:
        if row["to mark"]:
            row["your mark"] = "Made up" if "77" in row["reply"] else "supported"
    save(rows, out / "items.csv", "cp1252", ";")
    printed, rate = audit(log, "--max-made-up", "40%").out, results()["made_up"]
    assert rate["low"] < 0.25 < rate["high"] and rate["value"] == pytest.approx(0.25, abs=0.05)
    config = shlex.split(re.search("Serve it with (.*)", printed)[1])[1]
    threshold = parse_server_options("plain", config).defaults.grounding_threshold
    (chosen,) = (row for row in results()["thresholds"] if row["threshold"] == threshold)
    assert chosen["caught"]["value"] == 1 and chosen["false_alarms"]["value"] <= 0.1
    with pytest.raises(SystemExit, match="1"):
        audit(log, "--max-made-up", "10%")
    assert results()["made_up"] == rate
    assert (out / "journal.jsonl").read_text() == journal
    assert bot.metric("eaacd_tokens_total") == generated


def test_a_mark_that_could_mean_either_is_refused(audit, tmp_path, capsys):
    audit(log := [{"messages": [*MESSAGES, said(SOUND)]}])
    save([sheet(tmp_path / "out")[0] | {"your mark": "yes"}], tmp_path / "out/items.csv")
    assert "a mark is supported or made up, not 'yes'" in refusal_of(audit, capsys)(log)


def test_logged_text_stays_text_in_the_page_and_the_sheet(audit, tmp_path):
    text = "=1+77</mark><img src=x><script>alert()</script>"
    audit([{"id": text, "question": text, "context": text, "reply": text}], "--threshold", "0")
    document = dump_dom(tmp_path / "out/report.html")
    assert not document.xpath("//script | //img")
    assert [mark.text for mark in document.iter("mark")] == [text]
    (row,) = sheet(tmp_path / "out")
    assert {row[name] for name in ("id", "question", "reply", "flagged sentences")} == {f"'{text}"}
    page = (tmp_path / "out/report.html").read_text()
    assert measured(page, tmp_path, "return document.body.scrollWidth <= innerWidth", 360, 640)


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"messages": [WHEN, said(SOUND)]}], [], "Give --passage-tag"),
        ([{"question": "q", "Bot said": "a"}], [], "--column reply='Bot said'"),
        ([{"messages": []}], [], "holds no rows"),
        ([{"messages": MESSAGES}], ["--passage-tag", "<doc>"], "a tag's name alone"),
    ],
)
def test_a_log_that_gives_nothing_says_why(audit, capsys, rows, flags, cause):
    assert cause in refusal_of(audit, capsys)(rows, *flags)


def test_a_server_with_no_grounding_model_is_refused(audit, capsys, server):
    log = [{"messages": [*MESSAGES, said(SOUND)]}]
    assert "eaacd tune --grounding" in refusal_of(audit, capsys)(log, "--url", server.url)
