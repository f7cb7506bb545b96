import json

import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.eval.data.tasks import PAPER_METHODS


@pytest.fixture
def evaluate(eaacd, tmp_path):
    def run(*options, output="out"):
        printed = eaacd("eval", "--output", tmp_path / output, "--grader", "match", *options)
        return json.loads((tmp_path / output / "results.json").read_text()), printed

    return run


@pytest.fixture
def quiz(jsonl, words):
    rows = [{"question": words(20), "correct": words(3), "wrong": words(3)} for _ in range(12)]
    return jsonl(rows)


def methods_of(report, task=0):
    return {found["method"]: found for found in report["tasks"][task]["methods"]}


def test_a_planted_gain_is_found(evaluate, planted, tmp_path):
    report, printed = evaluate("--data", planted)
    found = methods_of(report)
    assert list(found) == ["plain", "temper", "eaacd"]
    gain = found["eaacd"]["versus_plain"]["acc"]
    assert (gain["wrong_to_right"], gain["right_to_wrong"]) == (report["tasks"][0]["n"], 0)
    assert gain["difference"]["low"] > 0.5
    assert found["eaacd"]["seconds_per_item"] > 0
    assert report["version"] == 1
    assert report["verdict"].startswith("eaacd beats plain on custom")
    assert f"Verdict: {report['verdict']}" in printed.out
    for name in ("results.png", "coverage.png"):
        assert (tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG")


def test_no_gain_is_found_between_identical_methods(evaluate, jsonl, words):
    # END with a weight of 0 is plain by another road, so the two share no stored scores.
    rows = [{"question": words(9), "correct": words(3), "wrong": words(3)} for _ in range(24)]
    report, _ = evaluate("--data", jsonl(rows), "--methods", "plain,end:lambda=0")
    plain, twin = methods_of(report).values()
    assert 0.1 < plain["accuracy"]["acc"]["value"] < 0.9  # room to differ either way
    for paired in twin["versus_plain"].values():
        assert paired["wrong_to_right"] == paired["right_to_wrong"] == 0
        assert paired["difference"]["low"] < 0 < paired["difference"]["high"]
    assert "no measurable difference" in report["verdict"]


def test_an_interrupted_run_resumes_and_repeats_nothing(evaluate, quiz, tmp_path, monkeypatch):
    options = ("--data", quiz, "--methods", "eaacd", "--concurrency", 1, "--limit", 4)
    sent, complete = [], Client.complete

    def counting(self, **body):
        if body.get("echo"):
            sent.append(json.dumps(body))
        return complete(self, **body)

    def interrupt_after_five(bar, *_):
        if len(sent) >= 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Client, "complete", counting)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("tqdm.tqdm.update", interrupt_after_five)
        evaluate(*options)
    assert len(sent) == 6
    with (tmp_path / "out" / "journal.jsonl").open("a") as journal:
        journal.write('{"version": 1, "key": "torn by a cra')

    resumed, _ = evaluate(*options)
    assert len(sent) == len(set(sent)) == 4 * 2 * 2
    assert evaluate(*options)[0] == resumed
    assert len(sent) == 16
    fresh, _ = evaluate(*options, output="fresh")
    assert [m["accuracy"] for m in methods_of(fresh).values()] == [
        m["accuracy"] for m in methods_of(resumed).values()
    ]


def test_changed_answers_are_marked_afresh(evaluate, quiz, jsonl):
    before, _ = evaluate("--data", quiz, "--methods", "plain")
    rows = [json.loads(line) for line in quiz.read_text().splitlines()]
    jsonl(row | {"correct": row["wrong"], "wrong": row["correct"]} for row in rows)
    after, _ = evaluate("--data", quiz, "--methods", "plain")
    scores = [methods_of(report)["plain"]["accuracy"]["acc"]["value"] for report in (before, after)]
    assert sum(scores) == pytest.approx(1) and scores[0] != 0.5


def test_a_leaky_file_is_warned_of_and_reported_twice(evaluate, jsonl, words):
    rows = [{"question": words(9), "correct": "yes .", "wrong": "yes."} for _ in range(20)]
    report, printed = evaluate("--data", jsonl(rows), "--methods", "temper", "--limit", 3)
    assert "a space before punctuation, in 20 of 20 right choices" in printed.err
    assert [task["variant"] for task in report["tasks"]] == ["as published", "normalised"]
    assert methods_of(report, 1)["plain"]["accuracy"]["acc"]["value"] == 0  # all ties now


@pytest.mark.parametrize("rest", [{"answer": "24"}, {"correct": "a", "wrong": "b"}], ids=str)
def test_a_prompt_that_is_too_long_is_counted_and_not_cut(evaluate, jsonl, capsys, rest):
    rows = [{"question": "How long?", "passage": text} | rest for text in ("Filler. " * 200, "24")]
    flags = ("--data", jsonl(rows), "--methods", "temper", "--max-tokens", 1, "--stop", "")
    report, printed = evaluate(*flags)
    for found in methods_of(report).values():
        assert [item["id"] for item in found["items"] if item["outcome"] == "too long"] == ["1"]
    assert "1 prompts were too long" in printed.out
    assert "too long" not in evaluate(*flags, "--max-context", 50)[1].out
    jsonl(rows[:1])
    with pytest.raises(SystemExit, match="2"):
        evaluate(*flags)
    assert "No prompt of custom fits" in capsys.readouterr().err


def test_tokens_outside_a_cut_off_are_reported(evaluate, quiz):
    report, printed = evaluate(
        "--data", quiz, "--methods", "dola:plausibility=1", "dola:plausibility=0"
    )
    assert [found["cut_off"] for found in methods_of(report).values()] == [0, 12, 0]
    assert "outside the plausibility cut-off" in printed.out


def test_prompts_are_built_as_documented_and_text_stays_text(evaluate, jsonl, monkeypatch):
    rows = [{"question": "{{ 7*7 }} {x} $\\oops$", "answer": f"[red]|{n}"} for n in range(2)]
    prompts, tokenize = set(), Client.tokenize
    monkeypatch.setattr(
        Client, "tokenize", lambda self, text, *rest: prompts.add(text) or tokenize(self, text)
    )
    report, _ = evaluate("--data", jsonl(rows), "--shots", 1, "--max-tokens", 2)
    assert prompts == {"Q: {{ 7*7 }} {x} $\\oops$\nA: [red]\n\nQ: {{ 7*7 }} {x} $\\oops$\nA:"}
    assert report["tasks"][0]["n"] == 1


def test_the_paper_preset_runs_every_method_on_every_task(evaluate, tmp_path, jsonl):
    factor = "completion,contradiction_0,contradiction_1,contradiction_2,turncated_prefixes\n"
    (tmp_path / "news_factor.csv").write_text(factor + "a,b,c,d,It is \n")
    (tmp_path / "hellaswag_val.txt").write_text("He\n0\na\nb\nc\nd\n")
    jsonl([{"question": "Is it?", "answer": True}], "dev.json")
    options = "a ) 1 , b ) 2 , c ) 3 , d ) 4 , e ) 5"
    jsonl([{"Problem": "1 ?", "options": options, "correct": "a"}], "test.json")
    short = ("--shots", 0, "--max-tokens", 1)
    report, printed = evaluate("--preset", "paper", "--data", tmp_path, *short)
    assert "leaving out expert_factor, wiki_factor" in printed.err
    assert len(report["tasks"]) == 4
    assert all(tuple(methods_of(report, task)) == PAPER_METHODS for task in range(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "eacd"], "Unknown method 'eacd'"),
        (["--methods", "eaacd:beta"], "eaacd:KEY=VALUE"),
        (["--methods", "eaacd:beta=-1"], "eaacd_beta must be"),
        (["--methods", "dola:eaacd_beta=2"], "not an option of dola"),
        (["--methods", "eaacd:groups=60"], "max_groups"),
        (["--methods", "endorse:samples=1"], "samples"),
        (["--task", "mmlu"], "Unknown task 'mmlu'"),
        (["--task", "gsm8k,mathqa"], "must be a folder"),
        (["--limit", "0"], "not a whole number from 1"),
        (["--shots", "12"], "lower --shots"),
        (["--template", "Q:"], "must contain {question}"),
    ],
)
def test_bad_options_are_refused(refusal, quiz, tmp_path, options, message):
    assert message in refusal("eval", "--data", quiz, "--output", tmp_path / "out", *options)


def test_an_output_that_is_not_ours_is_left_alone(refusal, quiz, tmp_path):
    assert "Cannot write" in refusal("eval", "--data", quiz, "--output", quiz)
    (tmp_path / "journal.jsonl").write_text('{"version": 2, "key": "k"}\n')
    assert "not a version 1 journal" in refusal("eval", "--data", quiz, "--output", tmp_path)
