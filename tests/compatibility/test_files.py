"""Files that release 0.1.0 wrote open whole, and give the results that they gave then.

`data/version1` was recorded on the tiny Qwen of the `server` fixture, by the commands below.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.eval.report.results import Report
from eaacd_vllm.cli.eval.run import contenders
from eaacd_vllm.observers.risk.model import RiskModel, features
from eaacd_vllm.options import Options, parse_server_options
from tests.support.command import run
from tests.support.recordings import DATA, assert_holds, read

pytestmark = pytest.mark.older

RECORDED = DATA / "version1"
ENDORSE = "endorse:samples=2:split=sentences"
COMMANDS = {  # by the folder of their journal and results
    "choices": "eval --data choices.csv --limit 2 --max-tokens 2 --output choices "
    f"--methods temper eaacd eaacd:beta=2 cd dola end scmoe {ENDORSE}",
    "chat": "eval --data open.jsonl --limit 3 --max-tokens 3 --shots 1 --chat --output chat "
    f"--methods eaacd dola:layers=high {ENDORSE}",
    "tuned-run": "tune --data choices.csv --methods eaacd:shadow=none --output tuned.json",
    "risk-run": "tune --risk --data open.jsonl --methods plain --max-tokens 2 --error-rate 0.5 "
    "--output risk.json",
}
# A new fit has the same weights, and a certified threshold in place of the estimated one.
CERTIFIED = {"version", "threshold", "coverage", "error_when_answering", "verdict"}


def without_empty_intervals(results):
    """That release gave a perfect AUROC an interval of zero width, which was wrong."""
    if isinstance(results, list):
        return [*map(without_empty_intervals, results)]
    if not isinstance(results, dict):
        return results
    if "low" in results and results["low"] == results["high"]:
        return {"value": results["value"]}
    return {key: without_empty_intervals(part) for key, part in results.items()}


def assert_same_results(new, old, ignore=()):
    assert_holds(new, without_empty_intervals(old), ignore)
    assert without_empty_intervals(new) == new


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RECORDED, tmp_path / "version1"))


@pytest.mark.parametrize("folder", COMMANDS)
def test_a_journal_replays_whole_to_the_same_results(server, copy, capsys, monkeypatch, folder):
    # The journal knows the checkpoint by its path, which differs in every test run. It has no
    # hidden states, which a server that offers them would be asked for.
    with Client(server.url) as client:
        monkeypatch.setattr(Client, "info", replace(client.info, model="tiny-qwen", risk_layers=()))
    run(capsys, *COMMANDS[folder].split(), "--grader=match", "--url", server.url)
    journal = Path(folder, "journal.jsonl")
    assert journal.read_bytes() == (RECORDED / journal).read_bytes()  # nothing was asked again
    for name in (f"{folder}/results.json", "tuned.json", "risk.json"):
        changed = CERTIFIED if folder == "risk-run" else {"verdict"}  # which is worded otherwise
        assert_same_results(read(name), read(RECORDED / name), ignore=changed)


def test_a_new_option_changes_a_journal_key_only_away_from_its_default(server, monkeypatch):
    class Later(Options):
        eaacd_novelty: float = 0.5

    def identity(spec, **defaults):
        with Client(server.url) as client:
            client.info = replace(client.info, defaults=client.info.defaults | defaults)
            return contenders.parse_method(spec).identity(client)

    stored = identity("eaacd")
    monkeypatch.setattr(contenders, "Options", Later)
    assert identity("eaacd", eaacd_novelty=0.5) == stored
    assert identity("eaacd", eaacd_novelty=0.0) != stored


@pytest.mark.parametrize("folder", COMMANDS)
def test_results_open_whole(folder):
    path = RECORDED / folder / "results.json"
    assert_holds(Report.model_validate_json(path.read_bytes()).model_dump(mode="json"), read(path))


@pytest.mark.parametrize(
    ("name", "decoding"), [("config.json", "dola,cd"), ("tuned.json", "plain")]
)
def test_a_config_opens_whole(name, decoding, monkeypatch):
    monkeypatch.chdir(RECORDED)
    server = parse_server_options(decoding, RECORDED / name)
    options = server.defaults.model_dump() | server.startup.model_dump()
    assert_holds(options, read(RECORDED / name), ignore={"version"})


def test_a_risk_model_opens_whole_and_gives_the_same_risks():
    model = RiskModel.load(RECORDED / "risk.json")
    assert_holds(model.model_dump(), read(RECORDED / "risk.json"))
    lines = (RECORDED / "risk-run/journal.jsonl").read_text().splitlines()
    risks = {
        entry["confidence"]: model.from_features(features(entry["trace"]))
        for entry in map(json.loads, lines)
    }
    (task,) = read(RECORDED / "risk-run/results.json")["tasks"]
    items = task["methods"][0]["items"]
    assert [risks[item["confidence"]] for item in items] == pytest.approx(
        [item["risk"] for item in items]
    )


def test_eval_gives_a_risk_model_the_same_figures(server, copy, capsys, monkeypatch):
    with Client(server.url) as client:
        monkeypatch.setattr(Client, "info", replace(client.info, model="tiny-qwen"))
    command = "eval --data open.jsonl --methods plain --max-tokens 2 --risk-model risk.json"
    run(capsys, *command.split(), "--grader=match", "--output", "risk-run", "--url", server.url)
    new, old = (
        read(folder / "risk-run/results.json")["tasks"][0]["methods"][0]["abstention"]
        for folder in (Path(), RECORDED)
    )
    assert_same_results(new, old)


def without_noise(summary):
    """A bootstrap's bounds hold only to within its resampling error."""
    if not isinstance(summary, dict):
        return summary
    if "value" not in summary:
        return {key: without_noise(part) for key, part in summary.items()}
    error = 0.1 * np.max(np.subtract(summary["high"], summary["low"]))
    return summary | {key: pytest.approx(summary[key], abs=error) for key in ("low", "high")}


@pytest.mark.parametrize(
    ("study", "flags"),
    [("layers", "--data open.jsonl --limit 6 --max-tokens 1"), ("groups", "--data choices.csv")],
)
def test_a_study_measures_the_same(checkpoint, copy, capsys, study, flags):
    run(capsys, "study", study, checkpoint("qwen"), *flags.split(), "--device", "cpu", "--output=.")
    new, old = read(f"{study}.json"), read(f"studies/{study}.json")
    assert_holds(new | {"model": "tiny-qwen"}, old | {"summary": without_noise(old["summary"])})
