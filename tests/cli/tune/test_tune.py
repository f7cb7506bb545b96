import json
import random

import pytest

from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.tune import search
from eaacd_vllm.options import parse_server_options


@pytest.fixture
def tune(eaacd, tmp_path):
    def run(data, *options):
        output = tmp_path / "decoding.json"
        printed = eaacd("tune", "--data", data, "--output", output, "--grader", "match", *options)
        # `--decoding eaacd --decoding-config FILE` goes through this at start-up.
        return parse_server_options("eaacd", output).defaults, printed.out

    return run


def swapped(row):
    return row | {"correct": row["wrong"], "wrong": row["correct"]}


def test_a_confirmed_winner_is_written_with_its_options(tune, planted):
    config, printed = tune(planted, "--methods", "temper", "eaacd:beta=3")
    assert (config.decoding, config.eaacd_beta) == ("eaacd", 3)
    assert "beats plain on 10 held-out items" in printed


def test_plain_is_picked_when_the_default_grid_has_nothing_better(tune, planted, jsonl):
    config, printed = tune(jsonl(map(swapped, json.loads(planted.read_text()))), "--limit", 12)
    assert config.decoding == "plain"
    assert "Nothing beat plain in the search" in printed
    assert "eaacd:beta=5" in printed and "scmoe:beta=0.1" in printed
    assert "cad:" not in printed  # there are no passages


def test_a_winner_that_fails_on_the_other_half_is_dropped(tune, planted, jsonl):
    _, second = search.halves(dataset.load(TASKS["custom"], planted))
    rows = json.loads(planted.read_text())
    data = jsonl(swapped(row) if i in second else row for i, row in enumerate(rows))
    config, printed = tune(data, "--methods", "eaacd")
    assert config.decoding == "plain"
    assert "not even the search's winner, eaacd" in printed


def test_repeats_of_a_question_stay_in_one_half(jsonl):
    rows = [{"question": f"q{random.Random(i).randrange(20)}", "answer": "a"} for i in range(99)]
    data = dataset.load(TASKS["custom"], jsonl(rows))
    first, second = ({data.items[i].question for i in half} for half in search.halves(data))
    assert first and second and not first & second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--limit", 5], "at least 12 different questions"),
        (["--methods", "endorse"], "runs in a client"),
        (["--error-rate", 0.1], "goes with --risk"),
        (["--risk", "--error-rate", 10], "between 0 and 1"),
        (["--confidence", 0.9], "--confidence goes with --risk"),
        (["--risk", "--confidence", 90], "from 0.5 to below 1"),
        (["--risk", "--confidence", "nan"], "from 0.5 to below 1"),
        (["--held-out", "other.csv"], "--held-out goes with --risk"),
        (["--risk", "--methods", "plain,eaacd"], "only one"),
        (["--risk"], "give it open questions"),
    ],
)
def test_bad_options_are_refused(refusal, planted, tmp_path, options, message):
    output = tmp_path / "tuned.json"
    assert message in refusal("tune", "--data", planted, "--output", output, *options)
    assert not output.exists()


def test_other_files_are_never_overwritten(refusal, planted):
    before = planted.read_text()
    assert "is not from eaacd tune" in refusal("tune", "--data", planted, "--output", planted)
    assert planted.read_text() == before
