"""Follows each guide from top to bottom, on a tiny model and a tiny checker.

tests/deploy follows the deployment guide, and test_readme.py compares printed outputs.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import shlex
import subprocess

import pytest

from eaacd_vllm.options import parse_server_options
from tests.support.checker import checker_file
from tests.support.command import run
from tests.support.manual import DEFAULT_URL, ROOT, blocks
from tests.support.server import serve

pytestmark = pytest.mark.slow

# These commands download public data, so they are only parsed.
DOWNLOADS = re.compile(r"--task truthfulqa|--preset paper|tune --checker")


class Reader:
    """Does what a guide says, in the current folder. A server's flags are always validated, but it
    starts only if a later command needs it."""

    def __init__(self, model, checker, capsys):
        self.model, self.checker, self.capsys = model, checker, capsys
        self.running = contextlib.ExitStack()
        self.printed = ""
        self._flags = self._server = None

    def follow(self, guide):
        for language, code in blocks(f"docs/guides/{guide}.md"):
            if language == "python":
                exec(code.replace(DEFAULT_URL, self.server.url), {})
            elif language == "bash":
                for command in filter(None, re.split(r"(?m)^(?=[a-z]+ )", code)):
                    self.shell(command.replace("\\\n", ""))

    def shell(self, command):
        program, *words = shlex.split(command, comments=True)
        if program == "make":
            make = ["make", "-C", ROOT, "--dry-run", "--silent", "--assume-old=install", *words]
            self.vllm(*shlex.split(subprocess.check_output(make, text=True))[1:])
        elif program == "curl":
            command = command.replace(DEFAULT_URL, self.server.url)
            reply = subprocess.check_output(["bash", "-eo", "pipefail", "-c", command], text=True)
            assert json.loads(reply).keys() & {"choices", "sentences"}, reply
            self.printed += reply
        elif DOWNLOADS.search(command):
            parser = argparse.ArgumentParser()
            importlib.import_module(f"eaacd_vllm.cli.{words[0]}.command").add_arguments(parser)
            parser.parse_args(words[1:])
        else:
            {"vllm": self.vllm, "eaacd": self.eaacd}[program](*words)

    def vllm(self, _serve, _model, *words):
        flags = dict(zip(words[::2], words[1::2], strict=True))
        options = parse_server_options(flags["--decoding"], flags.get("--decoding-config"))
        ours = {"grounding_checker": self.checker} if "grounding" in options.switches else {}
        ours |= {"risk_layers": [1]} if options.startup.risk_layers else {}
        if path := options.startup.risk_model:  # the server runs in another folder
            ours["risk_model"] = os.path.abspath(path)
        if ours:
            config = json.loads(flags["--decoding-config"]) | ours
            flags["--decoding-config"] = json.dumps(config)
        self.running.close()
        self._flags, self._server = [word for pair in flags.items() for word in pair], None

    @property
    def server(self):
        if self._server is None:
            small = ("--kv-cache-memory-bytes", 2**27, "--max-num-seqs", 32)
            self._server = self.running.enter_context(serve(self.model, *self._flags, *small))
        return self._server

    def eaacd(self, name, *words):
        words = [self.model if word == "MODEL" else word for word in words if word != "--mark"]
        words += ["--checker", self.checker] if name == "audit" else ["--max-tokens", 2]
        words += ["--url", self.server.url] if name not in ("audit", "study") else []
        words += ["--grader", "match"] if name in ("eval", "tune") else []
        self.printed += run(self.capsys, name, *words).out


@pytest.fixture
def reader(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    reader = Reader(checkpoint("qwen-small"), checker_file(tmp_path), capsys)
    with reader.running:
        yield reader


def read(path):
    return json.loads(path.read_text())


def test_every_guide_is_followed():
    guides = {page.stem for page in ROOT.glob("docs/guides/*.md")} - {"deployment"}
    assert [guide for guide in guides if f"test_{guide}" not in globals()] == []


def test_contrast(reader, tmp_path):
    reader.follow("contrast")
    assert re.findall(r"(\w+) changed \d of 2 tokens", reader.printed) == ["eaacd", "cad"]
    assert "eaacd changed" in (tmp_path / "page.html").read_text()


def test_evaluation(reader, tmp_path):
    reader.follow("evaluation")
    for folder, third in (("results", "eaacd"), ("support", "cad")):
        (task,) = read(tmp_path / folder / "results.json")["tasks"]
        assert [each["method"] for each in task["methods"]][::2] == ["plain", third]
    assert read(tmp_path / "decoding.json")["decoding"] == "plain"  # nothing helps random weights
    assert len(read(tmp_path / "studies/layers.json")["records"]) == 4


def test_grounding(reader):
    reader.follow("grounding")
    sound, invented = json.loads(reader.printed)["sentences"]
    assert sound["citations"][0]["id"] == "returns" and invented["start"] == sound["end"] + 1


def test_audit(reader):
    reader.follow("audit")
    assert "Mark 20 of the 40 replies" in reader.printed and "by 20 marks" in reader.printed


def test_risk(reader, tmp_path, monkeypatch):
    eaacd = reader.eaacd

    def with_labelled_questions(name, *words):
        """The guide's files are the user's own. Here an answer is right if it is a word."""
        path = words[words.index("--data") + 1]
        questions = [f"{number}, {path}?" for number in range(100)]
        prompts = [f"Q: {question}\nA:" for question in questions]
        choices = reader.server.complete(prompts, max_tokens=2, ignore_eos=False)
        with open(path, "w", encoding="utf-8") as file:
            file.write("question\tanswer\n")
            for question, choice in zip(questions, choices, strict=True):
                word = re.search(r"[^\W\d_]+", choice["text"])
                file.write(f"{question}\t{word[0] if word else 'something else'}\n")
        eaacd(name, *words)

    monkeypatch.setattr(reader, "eaacd", with_labelled_questions)
    reader.follow("risk")
    (choice,) = reader.server.complete("Q: Why?\nA:")
    assert 0 < choice["risk"] < 1
    assert read(tmp_path / "newer/results.json")["tasks"][0]["n"] == 100
