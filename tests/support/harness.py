"""Runs examples/lm_eval.sh, which is the stock harness, against a server."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "lm_eval.sh"


def harness_score(server, folder, text, ending):
    """The log-probability that it gives to `ending`, after `text` and a space."""
    data = folder / "sky.jsonl"
    data.write_text(json.dumps({"text": text, "choices": [ending, "green"], "label": 0}))
    task = {
        "task": "sky",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (folder / "sky.yaml").write_text(json.dumps(task))
    options = ["--tasks", "sky.yaml", "--log_samples", "--output_path", "out"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [EXAMPLE, server.model, server.url, *options],
        cwd=folder,
        env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (samples,) = folder.glob("out/**/samples_sky_*.jsonl")
    return float(json.loads(samples.read_text())["filtered_resps"][0][0])
