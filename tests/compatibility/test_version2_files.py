"""A risk file with a probe and a marked sheet, as 242b8d6 wrote them for the `server` fixture."""

import shutil
from pathlib import Path

import pytest

from eaacd_vllm.observers.risk.model import RiskModel
from tests.support.command import run
from tests.support.recordings import DATA, assert_holds, read

pytestmark = pytest.mark.older

RECORDED = DATA / "version2"
EVAL = (
    "eval",
    "--data",
    "open.jsonl",
    "--methods",
    "plain",
    "--max-tokens",
    2,
    "--grader",
    "match",
)


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RECORDED, tmp_path / "version2"))


def items(folder):
    (task,) = read(Path(folder, "results.json"))["tasks"]
    return task["methods"][0]["items"]


def test_a_risk_file_opens_whole_and_gives_the_same_risks(server, capsys):
    model = RiskModel.load("risk.json")
    assert model.probe
    assert_holds(model.model_dump(), read("risk.json"))
    run(capsys, *EVAL, "--risk-model", "risk.json", "--output", "new", "--url", server.url)
    new, old = (
        {item["id"]: item["risk"] for item in items(folder) if item["risk"] is not None}
        for folder in ("new", "risk-run")
    )
    assert len(old) > 40 and new == pytest.approx(old, abs=1e-3)


def test_a_marked_sheet_gives_the_same_outcomes(server, capsys):
    marks = ("--limit", 6, "--marks", "marked/items.csv")
    printed = run(capsys, *EVAL, *marks, "--output", "new", "--url", server.url).out
    assert "3 replies count as they were marked" in printed
    assert_holds(items("new"), items("marked"))
