"""Each kind of attention on vLLM's GPU runner, with our kernels and from graphs.

Without a GPU, the kernels are interpreted and the graphs replayed. FULL=1 adds slower set-ups.
"""

import contextlib
import re

import pytest
import torch

from tests.rehearsal import replay
from tests.rehearsal.cases import FULL
from tests.support.checkpoints import build_checkpoint
from tests.support.compare import (
    assert_matches_reference,
    assert_steps_match,
    generated_logprobs,
    random_prompt,
)
from tests.support.fp8_cache import RoundingReference, with_scales
from tests.support.offline import offline
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.server import INTERPRETER, serve

pytestmark = pytest.mark.slow

PROMPT = random_prompt(30, 9)  # the interpreter takes most of a second for each row
CASES = [
    {"eaacd_beta": 1.2},
    {"eaacd_beta": 1.2, "eaacd_shadow": "reencode"},
    {"decoding": "scmoe"},
]
SCALES = [(0.011, 0.03), (0.7, 0.004)]  # by layer, of keys and values; the last one saturates
only_in_full = pytest.mark.skipif(not FULL, reason="set FULL=1")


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


@only_in_full
def test_latent_attention_on_two_ranks_with_chunks_and_a_cached_prefix(checkpoint):
    path, prompt = checkpoint("deepseek-v3"), random_prompt(31)
    flags = ("--kv-cache-memory-bytes", 2**26, "--tensor-parallel-size", 2)
    flags += ("--max-num-batched-tokens", 16, "--max-num-seqs", 4)
    with serve(path, "--decoding", "eaacd,scmoe", "--dtype", "float32", *flags) as server:
        assert_all_match(server, reference := Reference(path), prompt)
        for _ in range(2):
            (choice,) = server.complete(prompt, logprobs=5)
        assert server.metric("vllm:prefix_cache_hits_total") == 32
        steps = reference.steps(prompt + choice["token_ids"][:-1], first=len(prompt) - 1)
        assert_steps_match(generated_logprobs(choice), steps)


@only_in_full
def test_latent_attention_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # Dynamo without Inductor
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    path = build_checkpoint("deepseek-v3", tmp_path / "model", num_hidden_layers=2)
    with offline(path, "eaacd,scmoe", compilation_config={"mode": 3}) as engine:
        runner = engine.llm.llm_engine.model_executor.driver_worker.model_runner
        assert not runner.get_model().model.do_not_compile
        assert runner.decoder.model.can_run_compiled
        assert_all_match(engine, Reference(path), PROMPT)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU rounds queries and weights too")
@pytest.mark.parametrize("kernels", ["twins", pytest.param("triton", marks=only_in_full)])
def test_an_fp8_cache_with_scales(kernels, tmp_path, monkeypatch):
    plain = build_checkpoint(
        "qwen3", tmp_path / "plain", num_hidden_layers=2, num_key_value_heads=1
    )
    reference = RoundingReference(plain, torch.float8_e4m3fn, SCALES, monkeypatch)
    path = with_scales(plain, tmp_path / "scaled", SCALES)
    with (
        offline(path, "eaacd,scmoe", kv_cache_dtype="fp8")
        if kernels == "twins"
        else on_the_gpu_runner(path, tmp_path, "--kv-cache-dtype", "fp8")
    ) as server:
        assert_all_match(server, reference, random_prompt(302, 7))
    assert reference.closest > 1e-5, "choose a prompt whose roundings are no near-ties"
