"""`vllm run-batch`, whose requests pass through none of the routes."""

import json
import subprocess

import pytest

from tests.support.forking import python
from tests.support.risk import risk_file
from tests.support.server import VLLM, environment

pytestmark = pytest.mark.slow


def test_a_stray_option_is_an_error_for_its_line_alone(checkpoint, tmp_path):
    model = str(checkpoint("qwen-small"))
    ask = {"model": model, "messages": [{"role": "user", "content": "Who?"}], "max_tokens": 2}
    always = {"risk": "decline", "risk_threshold": 0}
    bodies = {"stray": ask | {"risk": "decline"}, "right": ask | {"vllm_xargs": always}}
    lines = (
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
        for name, body in bodies.items()
    )
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    config = json.dumps({"risk_model": risk_file(tmp_path, model, "eaacd")})
    flags = ["--decoding", "eaacd", "--decoding-config", config, "--max-num-seqs", "2"]
    command = [python(), VLLM, "run-batch", "--model", model, *flags]
    command += ["-i", "in.jsonl", "-o", "out.jsonl"]
    subprocess.run(command, env=environment(), cwd=tmp_path, check=True, timeout=600)

    stray, right = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert stray["response"]["status_code"] == 400 and "vllm_xargs" in str(stray["error"])
    assert right["response"]["body"]["choices"][0]["finish_reason"] == "content_filter"
