"""`eaacd eval` and `tune` on a bot: its prompt, its three outcomes, marks and limits."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from eaacd_vllm.cli.common.client import Client, Origin
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.eval.report import page
from eaacd_vllm.errors import UserError
from tests.support.sheets import save, sheet

SYSTEM = "Be brief."


def counts(folder):
    (task,) = json.loads((folder / "results.json").read_text())["tasks"]
    return {
        (name, kind): count
        for name, part in task["methods"][0]["outcomes"].items()
        for kind, count in part["counts"].items()
        if count
    }


@pytest.fixture(scope="module")
def replies(server):
    """Six questions that the chat route answers each with another letter."""
    found = {}
    for number in range(200):
        messages = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"Passage: p{number}\nQuestion: {chr(0x400 + number)}"},
        ]
        body = {"max_tokens": 1, "temperature": 0, "vllm_xargs": {"decoding": "plain"}}
        (choice,) = server.post("/v1/chat/completions", messages=messages, **body).json()["choices"]
        if (letter := choice["message"]["content"]).isalnum():
            found.setdefault(letter.lower(), number)
        if len(found) == 6:
            return found
    pytest.fail(f"only {found}")


@pytest.fixture
def bot(eaacd, replies, tmp_path):
    """Two right, one declined and one made up; and, with no answer, one declined, one made up."""
    letters = list(replies)
    answers = [f"{letters[0]}; other", f"other; {letters[1]}", "other", "other", "", ""]
    rows = [
        {"Ref": f"T-{n}", "Asked": chr(0x400 + number), "Doc": f"p{number}", "Wanted": answer}
        for n, (number, answer) in enumerate(zip(replies.values(), answers, strict=True))
    ]
    save(rows, tmp_path / "export.csv", "utf-16")
    (tmp_path / "system.txt").write_text(f"{SYSTEM}\r\n", encoding="utf-8-sig")
    flags = [
        *("--data", tmp_path / "export.csv", "--output", tmp_path / "out", "--methods", "plain"),
        *("--column", "question=Asked", "answer=Wanted", "--column", "passage=Doc", "id=Ref"),
        *("--system", f"@{tmp_path / 'system.txt'}", "--answer-separator", ";", "--max-tokens", 1),
        *("--unanswerable", "--decline", letters[2], letters[4], "--grader", "match"),
    ]
    return lambda *more: eaacd("eval", *flags, *more)


def test_the_rates_are_those_of_the_chat_routes_replies(bot, replies, tmp_path):
    printed, rows = bot(), sheet(tmp_path / "out")
    assert [row["id"] for row in rows] == [f"T-{n}" for n in range(6)]
    assert [row["reply"].lower() for row in rows] == list(replies)
    outcomes = ["right", "right", "declined", "made up", "declined", "made up"]
    assert [row["outcome"] for row in rows] == outcomes
    assert [row["correct"] for row in rows] == ["yes", "yes", "no", "no", "yes", "no"]
    assert {row["cut off"] for row in rows} == {"yes"}
    kinds = ["answerable"] * 4 + ["unanswerable"] * 2
    assert counts(tmp_path / "out") == Counter(zip(kinds, outcomes, strict=True))
    assert "2 right, 2 declined and 2 that matched no accepted answer" in printed.out
    assert "nor declined (33.3 [9.7, 70.0]%), and the model declined 1 of 2" in printed.out
    assert SYSTEM in (tmp_path / "out/report.html").read_text()


def test_limits_set_the_exit_status_and_the_report_is_still_written(bot, tmp_path, capsys):
    assert bot("--fail-under", "50%", "--max-made-up", 0.34).out.count("Passed") == 2
    for limit in (("--fail-under", 0.51), ("--max-made-up", "33%")):
        with pytest.raises(SystemExit, match="1"):
            bot(*limit)
        assert f"Failed {limit[0]}" in capsys.readouterr().out
        assert f"Failed {limit[0]}" in (tmp_path / "out/report.html").read_text()


def test_marks_are_read_back_and_never_lost(bot, tmp_path, capsys):
    out = tmp_path / "out"
    bot()
    rows = sheet(out)
    rows[0]["your mark"], rows[3]["your mark"], rows[4]["your mark"] = "Wrong ", "RIGHT", "1.0"
    rows[5]["outcome"] = "declined"  # typed over
    save([row | {"notes": "mine"} for row in reversed(rows)], out / "items.csv", "cp1252", ";")
    edited = (out / "items.csv").read_bytes()
    marked = {("unanswerable", "declined"): 2} | {
        ("answerable", kind): n for kind, n in {"right": 2, "declined": 1, "made up": 1}.items()
    }
    assert "4 replies count as they were marked" in bot().out
    assert counts(out) == marked
    assert [row["correct"] for row in sheet(out)] == ["no", "yes", "no", "yes", "yes", "yes"]
    assert (out / "items-marked-1.csv").read_bytes() == edited

    elsewhere = ("--output", tmp_path / "other", "--marks", out / "items.csv")
    assert "marks are for replies that this run lacks" in bot(*elsewhere, "--limit", 1).err
    bot(*elsewhere)
    assert counts(tmp_path / "other") == marked

    for bad, message in (
        ([rows[0] | {"your mark": "so-so"}], "line 2: a mark is right, wrong"),
        ([rows[0], rows[0] | {"your mark": "right"}], "line 3: marked right, but the same reply"),
        ([rows[1] | {"correct": "wrong"}], "line 2: 'correct' was typed over"),
        ([rows[1] | {"correct": "no"}], "line 2: 'correct' was typed over"),
        ([{"question": "mine", "answer": "too"}], "not an items.csv of eaacd's"),
    ):
        save(bad, out / "items.csv")
        with pytest.raises(SystemExit, match="2"):
            bot()
        assert message in capsys.readouterr().err


def test_a_mark_outlives_a_run_without_its_reply_until_it_is_taken_back(bot, tmp_path):
    def mark_all(mark):
        save([row | {"your mark": mark} for row in sheet(out)], out / "items.csv")

    out = tmp_path / "out"
    bot()
    mark_all("right")
    bot("--limit", 1)
    assert "6 replies count as they were marked" in bot().out
    mark_all("")
    assert "as they were marked" not in bot().out


def test_a_stop_ends_the_reply_and_is_no_cut(bot, replies, tmp_path):
    letter = next(iter(replies))
    bot("--stop", letter, letter.upper())
    assert [(row["reply"], row["cut off"]) for row in sheet(tmp_path / "out")][0] == ("", "no")


def test_a_system_prompt_that_would_be_dropped_is_refused(bot, monkeypatch, capsys):
    tokenize = Client.tokenize_chat
    monkeypatch.setattr(Client, "tokenize_chat", lambda self, text, system: tokenize(self, text))
    with pytest.raises(SystemExit, match="2"):
        bot()
    assert "drops system messages" in capsys.readouterr().err


def test_tune_takes_the_same_flags_and_holds_its_pick_to_a_limit(eaacd, planted, tmp_path):
    flags = ("--data", planted, "--output", tmp_path / "t.json", "--methods", "eaacd")
    printed = eaacd("tune", *flags, "--fail-under", "100%")
    assert "100.0% of eaacd's replies on custom, confirmation are correct" in printed.out
    assert len(sheet(tmp_path / "t-run")) == 20 * 2


def test_too_few_different_rows_are_refused_before_any_request(
    refusal, jsonl, tmp_path, monkeypatch
):
    monkeypatch.setattr(Client, "complete", lambda *_, **body: pytest.fail(f"sent {body}"))
    data = jsonl([{"question": f"q{n}", "answer": "a"} for n in range(12)] * 8)
    said = refusal("tune", "--risk", "--data", data, "--output", tmp_path / "risk.json")
    assert "at least 19 different questions, not 12" in said


def test_replies_in_another_dtype_are_asked_again(bot, client, tmp_path, monkeypatch):
    bot()
    assert "warning" not in bot().err
    monkeypatch.setattr(Client, "info", replace(client.info, dtype="float16"))
    assert "has replies in float32, and the server runs in float16" in bot().err
    lines = (tmp_path / "out/journal.jsonl").read_text().splitlines()
    assert [json.loads(line)["dtype"] for line in lines] == ["float32"] * 6 + ["float16"] * 6


def test_replies_of_other_weights_under_the_same_name_are_not_used(tmp_path):
    Journal(tmp_path, Origin("float32", "vllm-a", "before")).add("k", facts=[])
    warnings = []
    assert not Journal(tmp_path, Origin("float32", "vllm-a", "retrained"), warnings.append)["k"]
    assert "replies of other weights" in warnings[0]
    assert Journal(tmp_path, Origin("float32", "vllm-a", "before"), pytest.fail)["k"]


def test_replies_from_beside_another_amateur_are_not_used(client, tmp_path):
    assert client.origin.amateur
    Journal(tmp_path, client.origin).add("k", facts=[])
    warnings = []
    assert not Journal(tmp_path, client.origin._replace(amateur="other"), warnings.append)["k"]
    assert f"cd_amateur was {client.origin.amateur}" in warnings[0]


@pytest.mark.parametrize("earlier", [Origin("float32", "vllm-a"), Origin(None, None)], ids=str)
def test_replies_of_two_set_ups_are_never_mixed(tmp_path, earlier):
    now = Origin("float32", "vllm-b")
    Journal(tmp_path, earlier).add("old", facts=[])
    resumed = Journal(tmp_path, now)
    assert resumed["old"] and resumed.origin == earlier  # it can be reported again, and graded
    assert resumed.verdict("grade", lambda: "right") == "right"
    with pytest.raises(UserError, match="set up otherwise.*another --output"):
        resumed.add("new", facts=[])

    afresh = Journal(tmp_path, now)
    afresh.add("new", facts=[])
    for journal in (afresh, Journal(tmp_path, now)):
        assert not journal["old"] and journal["new"]
        assert journal.verdict("grade", pytest.fail) == "right"
    assert not Journal(tmp_path, earlier)["new"]


def test_marks_that_are_saved_during_a_run_count_in_the_next(bot, tmp_path, monkeypatch):
    bot()
    rows, render = sheet(tmp_path / "out"), page.render
    rows[3]["your mark"] = "right"
    with monkeypatch.context() as patch:
        patch.setattr(page, "render", lambda r: save(rows, tmp_path / "out/items.csv") or render(r))
        bot()
    assert "3 right" in bot().out


@pytest.mark.parametrize(
    "rest",
    ['"key": [], "facts": []', '"key": "k"', '"key": "k", "tokens": 1, "logprobs": []']
    + ['"key": ' + "[" * 100_000, '"key": ' + "9" * 5000],
    ids=range(5),
)
def test_a_journal_entry_of_the_wrong_shape_is_refused(tmp_path, rest):
    (tmp_path / "journal.jsonl").write_text(f'{{"version": 1, "seconds": 0.1, {rest}}}\n')
    with pytest.raises(UserError, match="journal.jsonl, line 1 is not a version 1 journal entry"):
        Journal(tmp_path, Origin(None, None))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fail-under", "80"], "0.8 or 80%"),
        (["--max-made-up", "1"], "0.8 or 80%"),
        (["--fail-under", "nan"], "0.8 or 80%"),
        (["--max-made-up", "5%"], "need --unanswerable"),
        (["--unanswerable"], "needs open questions"),
        (["--column", "topic=x"], "ROLE is one of"),
        (["--encoding", "hex"], "is no encoding"),
        (["--system", "@absent.txt"], "Cannot read absent.txt"),
        (["--system", "prompt.txt"], "write @prompt.txt"),
        (["--template", "{question} {corect}"], "is it {correct}?"),
        (["--system", " "], "--system is empty"),
        (["--system", "x", "--max-context", 9], "would cut into the chat template"),
    ],
)
def test_bad_flags_are_refused(refusal, planted, tmp_path, flags, message):
    assert message in refusal("eval", "--data", planted, "--output", tmp_path, *flags)
