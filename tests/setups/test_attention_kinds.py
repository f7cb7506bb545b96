"""Each kind of attention on vLLM's GPU runner, with our kernels and from graphs.

Without a GPU, the kernels are interpreted and the graphs replayed. FULL=1 adds slower set-ups.
"""

import contextlib
import re

import torch

from tests.rehearsal import replay
from tests.support.checkpoints import build_checkpoint
from tests.support.compare import assert_matches_reference, random_prompt
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.server import INTERPRETER, serve

PROMPT = random_prompt(30, 9)  # the interpreter takes most of a second for each row
CASES = [
    {"eaacd_beta": 1.2},
    {"eaacd_beta": 1.2, "eaacd_shadow": "reencode"},
    {"decoding": "scmoe"},
]


@contextlib.contextmanager
def on_the_gpu_runner(path, folder, *flags):
    on_gpu = torch.cuda.is_available()
    with serve(
        path,
        *("--decoding", "eaacd,scmoe", "--decoding-config", '{"max_groups": 3}'),
        *("--dtype", "float32", "--max-model-len", 24, "--kv-cache-memory-bytes", 2**22),
        *("--max-num-batched-tokens", 2, "--max-num-seqs", 2, *flags),
        env={} if on_gpu else INTERPRETER | plugged(folder, replay.ENTRY_POINTS),
    ) as server:
        assert re.search(r"self-check passed .* graphs \d", server.log())
        yield server


def assert_all_match(server, reference, prompt):
    query, reencode, _ = (
        assert_matches_reference(server, reference, prompt, options, new_tokens=2)
        for options in CASES
    )
    assert sum(bool(step.trace["masked_positions"]) for step in query) >= len(prompt) / 2
    pairs = zip(query, reencode[: len(prompt)], strict=False)
    assert max(abs(a.logprobs - b.logprobs).max() for a, b in pairs) > 0.05


def test_sinks_and_alternating_windows(tmp_path):
    path = build_checkpoint("gpt-oss", tmp_path / "model", num_hidden_layers=2, sliding_window=5)
    with on_the_gpu_runner(path, tmp_path, "--block-size", 4) as server:
        assert_all_match(server, Reference(path), PROMPT)


def test_latent_attention(tmp_path):
    path = build_checkpoint("deepseek-v3", tmp_path / "model", num_hidden_layers=2)
    with on_the_gpu_runner(path, tmp_path) as server:
        assert_all_match(server, Reference(path), PROMPT)
