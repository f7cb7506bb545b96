import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "lm_eval.sh"


def test_stock_harness_scores_with_the_servers_default_method(server, client, jsonl, tmp_path):
    data = jsonl([{"text": "The sky is", "choices": ["blue", "green"], "label": 0}])
    task = {
        "task": "sky",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "sky.yaml").write_text(json.dumps(task))
    options = ["--tasks", "sky.yaml", "--log_samples", "--output_path", "out"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [EXAMPLE, server.model, server.url, *options],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    def score(method):
        (choice,) = client.complete(
            prompt="The sky is blue",
            max_tokens=0,
            echo=True,
            logprobs=1,
            vllm_xargs={"decoding": method},
        )["choices"]
        return sum(choice["logprobs"]["token_logprobs"][-len(" blue") :])

    (samples,) = tmp_path.glob("out/**/samples_sky_*.jsonl")
    logged = float(json.loads(samples.read_text())["filtered_resps"][0][0])
    assert logged == pytest.approx(score("eaacd"), abs=1e-3)
    assert logged != pytest.approx(score("plain"), abs=1e-2)
