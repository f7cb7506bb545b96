"""The README's commands and examples, and the outputs that two guides show, under `make serve`."""

import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.granite import only_granite
from tests.support.manual import DEFAULT_URL, ROOT, blocks, shell_blocks
from tests.support.server import environment, free_port, started

pytestmark = pytest.mark.slow

_NUMBER = re.compile(r"\d+\.\d+")

README = blocks("README.md")
EXAMPLES = [(code, README[at + 1][1]) for at, (kind, code) in enumerate(README) if kind == "python"]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    port = free_port()
    make = ["make", "-C", ROOT, "--assume-old=install", "serve", f"VENV={sys.prefix}"]
    with (
        only_granite(tmp_path_factory),
        started([*make, f"ARGS=--port {port}"], port, timeout=900) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for all tests, so that the audit resumes and reads each reply once."""
    folder = tmp_path_factory.mktemp("readme")
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.fixture
def run(granite, folder):
    """With the test's server in place of the default one."""
    env = environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    url = f"$([ $1 = audit ] || echo --url {granite.url})"  # the audit needs none
    redirect = f'eaacd() {{ command eaacd "$@" {url}; }}\n'

    def run(code, program="bash"):
        code = code.replace(DEFAULT_URL, granite.url)
        command = ["bash", "-eo", "pipefail", "-c", redirect + code]
        if program != "bash":
            command = [program, "-c", code]
        done = subprocess.run(command, cwd=folder, env=env, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def assert_as_shown(printed, shown):
    """Another CPU may round a score's last digit otherwise."""
    assert _NUMBER.sub("", printed).split() == _NUMBER.sub("", shown).split()
    ours, theirs = ([*map(float, _NUMBER.findall(text))] for text in (printed, shown))
    assert ours == pytest.approx(theirs, abs=0.011)


def test_the_first_commands_are_targets_of_the_makefile():
    commands = [line.split("#")[0].split() for line in shell_blocks("README.md")[0].splitlines()]
    assert commands == [["make", "serve"], ["make", "test"]]
    for command in commands:
        subprocess.run([*command, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def test_each_example_prints_what_the_readme_shows(run):
    """They are one program, as when pasted in turn."""
    code, shown = ("".join(parts) for parts in zip(*EXAMPLES, strict=True))
    assert len(EXAMPLES) == 3
    assert_as_shown(run(code, "python"), shown)


def test_the_readmes_commands(run, folder):
    commands = "".join(shell_blocks("README.md")[1:])
    printed = run(commands.replace(" --mark", ""))  # tests/cli/audit marks in a browser
    assert re.search(r"eaacd changed [1-9]\d* of \d+ tokens", printed)
    (task,) = json.loads((folder / "results/results.json").read_text())["tasks"]
    assert task["n"] == 24
    assert json.loads((folder / "audit/results.json").read_text())["judged"] == 40


def test_a_written_reply_is_judged_as_the_guide_shows(run):
    (curl,) = (code for code in shell_blocks("docs/guides/grounding.md") if code.startswith("curl"))
    sound, invented = json.loads(run(curl))["sentences"]
    (shown,) = json.loads(dict(blocks("docs/guides/grounding.md"))["json"])["sentences"]
    assert sound == shown | {"unsupported": pytest.approx(shown["unsupported"], abs=0.01)}
    assert invented["flagged"]


def test_the_audit_goes_from_a_log_to_a_rate_and_a_served_configuration(run, granite, folder):
    first, second = shell_blocks("docs/guides/audit.md")
    assert "Mark 20 of the 40 replies" in run(first.replace(" --mark", ""))
    printed, shown = run(second), dict(blocks("docs/guides/audit.md"))["text"]
    # Another CPU may rank two replies otherwise, which changes the picks and so every figure.
    verdicts = (re.search("About.*?marks", text, re.S)[0] for text in (printed, shown))
    assert len({" ".join(re.sub(r"\d+", "", text).split()) for text in verdicts}) == 1
    rate = json.loads((folder / "audit/results.json").read_text())["made_up"]
    true_rate = (ROOT / "examples/support_marks.csv").read_text().count("made up") / 40
    assert rate["low"] <= true_rate <= rate["high"]

    options = json.loads(shlex.split(printed.splitlines()[-1])[-1])
    with (folder / "audit/items.csv").open(encoding="utf-8-sig", newline="") as sheet:
        worst = max(csv.DictReader(sheet), key=lambda row: float(row["score"]))
    log = (ROOT / "examples/support_log.jsonl").read_text(encoding="utf-8").splitlines()
    (chat,) = (chat for chat in map(json.loads, log) if chat["id"] == worst["id"])
    body = {"messages": chat["messages"], "vllm_xargs": options}
    sentences = granite.http.post("/v1/decoding/ground", json=body).json()["sentences"]
    assert worst["flagged sentences"] and any(each["flagged"] for each in sentences)
