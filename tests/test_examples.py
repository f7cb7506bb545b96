"""examples/lm_eval.sh is run by tests/evaluation."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.command import run
from tests.support.server import environment

EXAMPLES = Path(__file__).parents[1] / "examples"


def answers(example, argument):
    command = [sys.executable, EXAMPLES / example, argument]
    output = subprocess.check_output(command, env=environment(), text=True, timeout=600)
    lines = (line.partition(": ") for line in output.split("\n"))
    return {method: text for method, _, text in lines if method in ("plain", "eaacd")}


def test_openai_client(server):
    printed = answers("openai_client.py", server.url)
    assert printed["plain"] != printed["eaacd"]


def test_offline_engine_answers_as_the_server_does(server):
    prompt = "The longest river that flows entirely within the borders of Spain is the"
    printed = answers("offline.py", server.model)
    for method in ("plain", "eaacd"):
        (choice,) = server.complete(prompt, {"decoding": method}, max_tokens=12, ignore_eos=False)
        assert printed[method] == repr(choice["text"])
    assert printed["plain"] != printed["eaacd"]


def test_the_sample_questions(server, capsys, tmp_path):
    data = ("--data", EXAMPLES / "questions.csv", "--max-tokens", 2)
    run(capsys, "eval", "--url", server.url, *data, "--output", tmp_path)
    (task,) = json.loads((tmp_path / "results.json").read_text())["tasks"]
    assert task["n"] == 24
    assert [method["method"] for method in task["methods"]] == ["plain", "temper", "eaacd"]
