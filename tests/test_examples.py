"""examples/lm_eval.sh is run by tests/cli/eval."""

import subprocess
from pathlib import Path

import pytest

from tests.support.forking import python
from tests.support.server import environment, serve

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
LABELS = ("plain", "eaacd", "cad", "message", "tool")


def answers(example, argument):
    command = [python(), EXAMPLES / example, argument]
    output = subprocess.check_output(command, env=environment(), text=True, timeout=600)
    lines = (line.partition(": ") for line in output.split("\n"))
    return {method: text for method, _, text in lines if method in LABELS}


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
    passage = "The Ebro flows 930 km through Spain alone."
    marked, plain = (
        server.complete(f"{passage} {prompt}", xargs, max_tokens=12, ignore_eos=False)[0]["text"]
        for xargs in ({"decoding": "cad", "passage": passage}, {"decoding": "plain"})
    )
    assert printed["cad"] == repr(marked) != repr(plain)


def test_retrieval_with_a_tool(checkpoint):
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "granite")
    compact = (
        "--structured-outputs-config",
        '{"backend": "xgrammar", "disable_any_whitespace": true}',
    )
    flags = ("--decoding", "cad", "--kv-cache-memory-bytes", 2**24, *tools, *compact)
    with serve(checkpoint("granite"), *flags) as server:
        assert answers("retrieval.py", server.url).keys() == {"message", "tool"}
        assert server.metric("eaacd_requests_total", method="cad") == 2
