"""`eaacd audit --url`, and whether an audit foretells what a server does."""

import json
import shlex

import pytest

from tests.cli.audit.chats import DATA, Folder, chat, write_log
from tests.observers.grounding.asking import ANSWER, INVENTED, MESSAGES, SHIPPING, SOUND, ask
from tests.support.command import refusal_of, run

REPLIES = [SOUND, INVENTED, ANSWER, f"Steps:\n\n1. {SOUND}\n2. It is 777.", '{"days": 77, "a": 1}']


@pytest.fixture
def audit(capsys, tmp_path):
    def command(name, *arguments):
        flags = "--output", tmp_path / name, "--threshold", 0.5, "--show-flags"
        run(capsys, "audit", *arguments, *flags)
        return Folder(tmp_path / name)

    return command


@pytest.fixture
def log(tmp_path):
    rows = [{"messages": [*MESSAGES, {"role": "assistant", "content": x}]} for x in REPLIES]
    return write_log(tmp_path / "log.jsonl", rows)


def test_a_server_gives_the_verdicts_that_the_command_does(audit, bot, log, tmp_path):
    table = {"question": "When?", "context": SHIPPING, "reply": ANSWER}
    more = write_log(tmp_path / "more.jsonl", [table, chat(ANSWER, source=None)])
    names = "anthropic-tool-result.jsonl", "sharegpt.json", "fenced-reply.jsonl"
    logs = log, more, *(DATA / "logs" / name for name in names)
    served = audit("served", *logs, "--url", bot.url)
    config = json.loads(shlex.split(served.results["serve_with"])[-1])
    own = audit("own", *logs, "--checker", config["grounding_checker"], "--passage-tag", "doc")
    assert (served.rows, served.results["judged"]) == (own.rows, 10)
    assert config["passage_tag"] == "doc"


def test_each_mode_does_what_the_audit_said(audit, bot, saying, log):
    folder = audit("out", log, "--url", bot.url)
    foretold = {row["reply"]: row["withhold would"] for row in folder.rows}
    for reply in REPLIES:
        for mode in ("withhold", "decline"):
            text = ask(bot, saying(reply, grounding=mode, decline_text="No.")).text
            done = {reply: "deliver", "No.": "decline"}.get(text, "shorten")
            would = foretold[reply]
            assert done == ("decline" if (mode, would) == ("decline", "shorten") else would)
    assert set(foretold.values()) == {"deliver", "shorten", "decline"}


def test_a_reply_that_the_server_refuses_is_counted(audit, bot, tmp_path):
    log = write_log(tmp_path / "log.jsonl", [chat(SOUND), chat("So. " * 60_000)])
    results = audit("out", log, "--url", bot.url).results
    ((cause, count),) = results["not_judged"].items()
    assert "up to 200,000 characters" in cause and (count, results["picked"]) == (1, 2)


def test_a_server_with_no_checker_is_refused(audit, capsys, server, log):
    assert "Leave out --url" in refusal_of(audit, capsys)("out", log, "--url", server.url)
