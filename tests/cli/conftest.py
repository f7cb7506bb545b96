import json
import random
from string import ascii_lowercase

import pytest

from eaacd_vllm.cli.common.client import Client
from tests.support.command import refusal_of, run


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def eaacd(server, capsys):
    """Run a command against the test server, and return what it printed."""
    return lambda command, *arguments: run(capsys, command, "--url", server.url, *arguments)


@pytest.fixture
def refusal(eaacd, capsys):
    return refusal_of(eaacd, capsys)


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="questions.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def words():
    """Random words, the same in every run."""
    generator = random.Random(0)
    return lambda length: "".join(generator.choices(ascii_lowercase, k=length))


@pytest.fixture(scope="session")
def planted(server, tmp_path_factory):
    """Questions on which EAACD and plain prefer different letters, with EAACD's marked right."""
    questions = [f"Number {i}?" for i in range(10, 90)]
    with Client(server.url) as client:
        ids = client.tokenize(ascii_lowercase, special_tokens=False)
        eaacd, plain = (
            client.complete(
                prompt=[f"Q: {question}\nA: " for question in questions],
                max_tokens=1,
                temperature=0,
                allowed_token_ids=ids,
                vllm_xargs={"decoding": method},
            )["choices"]
            for method in ("eaacd", "plain")
        )
    rows = [
        {"question": question, "correct": ours["text"], "wrong": theirs["text"]}
        for question, ours, theirs in zip(questions, eaacd, plain, strict=True)
        if ours["text"] != theirs["text"]
    ]
    assert len(rows) >= 20
    path = tmp_path_factory.mktemp("planted") / "questions.json"
    path.write_text(json.dumps(rows[:20]))
    return path
