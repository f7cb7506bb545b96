"""No run, rotation, new score or full disk loses a mark, or changes what it stands for."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from eaacd_vllm.cli.audit import command
from eaacd_vllm.cli.audit.ledger import Ledger, Mark
from tests.cli.audit.chats import DATA, INVENTED, SHIPS, Folder, chat, chats

OLD = Folder(DATA / "version3/audit")
LOG = chats(100)


@pytest.fixture
def marked(audit, out):
    """The rate, once the sheet has been marked and read."""
    audit(LOG, "--picks", 20)
    out.mark()
    audit(LOG)
    assert out.results["marked"] == 20
    return out.results["made_up"]


def old_rows():
    return (OLD.path / "log.jsonl").read_text().splitlines()


def test_a_folder_of_the_last_release_opens_with_its_marks_at_their_weights(audit, out):
    shutil.copytree(OLD.path, out.path)
    judged = [row for row in map(json.loads, old_rows()) if not row["id"].startswith("empty")]
    for _ in range(2):
        audit(judged, "--passage-tag", "doc")
        assert out.weights == OLD.weights and len(set(OLD.weights.values())) == 4
        assert (out.results["picked"], out.results["marked"]) == (20, 20)
        assert out.results["made_up"]["value"] == OLD.results["made_up"]["value"]


def test_the_replies_that_it_left_out_get_picks_of_their_own(audit, out):
    shutil.copytree(OLD.path, out.path)
    audit(log := OLD.path / "log.jsonl", "--passage-tag", "doc", "--picks", 20)
    added = dict(out.weights.items() - OLD.weights.items())
    assert len(out.weights) == len(OLD.weights) + len(added) and sum(added.values()) == 6
    assert out.results["made_up"] is None
    out.mark(is_made_up=lambda row: row["reply"] != SHIPS)
    audit(log, "--passage-tag", "doc")
    whole = (61 * OLD.results["made_up"]["value"] + 6) / 67
    assert out.results["made_up"]["value"] == pytest.approx(whole)


def test_the_marks_that_it_had_set_aside_are_read(audit, out):
    shutil.copytree(OLD.path, out.path)
    (out.path / "items.csv").unlink()
    audit(OLD.path / "log.jsonl", "--passage-tag", "doc")
    assert out.results["marked"] == 20


@pytest.mark.parametrize("column", ["to mark", "question"])
def test_marks_one_column_off_count(audit, out, column):
    audit(LOG, "--picks", 20)
    out.mark(column)
    assert "one column away" in audit(LOG).err
    assert all(row["your mark"] == "made up" for row in out.rows[:20] if "77" in row["reply"])
    assert out.results["marked"] == 20


def test_a_customers_ok_is_no_mark(audit, out):
    for log in ([chat(INVENTED, "OK.")], [chat(INVENTED, "OK.")], [chat(SHIPS)]):
        audit(log)
    assert not Ledger(out.path).history


def test_a_mark_that_could_mean_either_is_refused_and_left(audit, refused, out):
    audit(log := [chat(SHIPS)])
    out.save([out.rows[0] | {"your mark": "yes"}])
    assert "a mark is supported or made up, not 'yes'" in refused(log)
    assert out.rows[0]["your mark"] == "yes"


def test_marks_outlive_the_sheet_and_a_rotated_log(audit, out, marked):
    assert "20 marks are of replies that are not in this log" in audit(chats(30, start=100)).err
    (out.path / "items.csv").unlink()
    audit(LOG)
    assert out.results["made_up"] == marked
    assert not [*out.path.glob("items-*")]


def test_new_scores_change_no_pick_and_no_weight(audit, out, marked, tiny_checker, tmp_path):
    weights, fitted = out.weights, json.loads(Path(tiny_checker).read_text())
    line = fitted["head"]["unsupported"]
    line.update(intercept=-line["intercept"], weights=[-each for each in line["weights"]])
    (opposite := tmp_path / "opposite.json").write_text(json.dumps(fitted))
    audit(LOG, "--checker", opposite, "--seed", 1, "--threshold", 0.5)
    assert (out.weights, out.results["made_up"]) == (weights, marked)
    assert {row["flagged sentences"] for row in out.rows} == {"", SHIPS}


def test_a_longer_log_and_more_picks_keep_every_pick(audit, out, marked):
    weights = out.weights
    audit(LOG + chats(1, start=100))
    assert out.weights == weights and out.results["made_up"]["high"] > marked["high"]
    audit(longer := LOG + chats(100, start=100))
    assert weights.items() < out.weights.items() and out.results["picked"] == 30
    audit(longer, "--picks", 200)
    assert out.results["marked"] == 20 and set(out.weights.values()) == {1}


def test_marks_that_are_saved_during_a_run_count(audit, out, monkeypatch):
    audit(LOG, "--picks", 20)
    judge_all = command.judge_all
    monkeypatch.setattr(command, "judge_all", lambda *work: out.mark() and judge_all(*work))
    audit(LOG)
    assert out.results["marked"] == 20


def test_a_sheet_changes_a_mark_but_a_stale_copy_does_not(audit, out):
    def mark_after(*flags):
        audit(log, *flags)
        return out.rows[0]["your mark"]

    audit(log := [chat(SHIPS)])
    copy = out.mark(name="copy.csv")
    assert mark_after("--marks", copy) == "supported"
    key = out.rows[0]["key"][1:13]
    Ledger(out.path).add(Mark(key=key, mark="made up", by="page"))
    assert mark_after("--marks", copy) == "made up"
    for mark in ("supported", "made up", "supported"):
        out.save([out.rows[0] | {"your mark": mark}])
        assert mark_after() == mark


def test_a_sheet_with_notes_is_set_aside(audit, out):
    audit(log := [chat(SHIPS)])
    out.save([out.rows[0] | {"notes": "Ask Billing."}])
    audit(log)
    assert "Ask Billing." in (out.path / "items-marked-1.csv").read_text()


@pytest.mark.parametrize("writes", range(4))
def test_a_disk_that_fills_at_any_write_loses_no_mark(audit, refused, out, monkeypatch, writes):
    def fsync(descriptor):
        if not next(room, False):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 40)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    audit(log := chats(12))
    out.mark()
    room = iter([True] * writes)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refused(log, "--max-made-up", "5%")
    assert "3 of the 12 replies" in audit(log).out


def test_a_ledger_of_a_later_release_is_refused(audit, refused, out):
    audit(log := [chat(SHIPS)])
    with (out.path / "marks.jsonl").open("a") as file:
        file.write('{"version": 2, "key": "a", "mark": "made up", "by": "page"}\n')
    assert "line 3 is not a version 1 entry" in refused(log)
