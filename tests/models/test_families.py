"""Other families. Qwen1.5-MoE is in tests/methods; Granite and Qwen3 are in test_installed.py."""

import hashlib
import json

import pytest
import torch
from safetensors import safe_open

from eaacd_vllm.models.llama_moe_config import LlamaMoEConfig
from tests.support.checkpoints import build_checkpoint
from tests.support.compare import (
    TOLERANCE,
    assert_matches_reference,
    generated_logprobs,
    random_prompt,
)
from tests.support.offline import offline
from tests.support.reference import Reference
from tests.support.server import serve
from tests.support.shapes import SHAPES

pytestmark = pytest.mark.slow

CASES = [{}, {"eaacd_shadow": "reencode"}, {"decoding": "scmoe"}, {"decoding": "end"}]
CASES += [{"decoding": "cad", "passage_tokens": [3, 30]}]
METHODS = ("--decoding", "eaacd,scmoe,end,cad")


def assert_family_matches(server, path):
    reference = Reference(path)
    for options in CASES:
        assert_matches_reference(server, reference, random_prompt(50), options)


@pytest.mark.parametrize(
    "name", ["olmoe", "deepseek", "glm", "minimax", "gpt-oss", "deepseek-v2", "deepseek-v3"]
)
def test_family(checkpoint, name):
    with offline(checkpoint(name), METHODS[1], trust_remote_code=name == "deepseek") as engine:
        assert_family_matches(engine, checkpoint(name))


def test_expert_parallelism_matches_one_rank(checkpoint, capfd):
    def answers(engine):
        request = {"max_tokens": 4, "logprobs": 5}
        return [engine.complete(random_prompt(51), options, **request)[0] for options in CASES]

    path = checkpoint("glm")
    with offline(path, METHODS[1], tensor_parallel_size=2, enable_expert_parallel=True) as engine:
        assert "Local/global number of experts: 6/12" in "".join(capfd.readouterr())
        two = answers(engine)
    with offline(path, METHODS[1]) as engine:
        one = answers(engine)
    for a, b in zip(one, two, strict=True):
        assert a["token_ids"] == b["token_ids"]
        for ours, theirs in zip(generated_logprobs(a), generated_logprobs(b), strict=True):
            top = sorted(ours.values()), sorted(theirs.values())
            assert top[0] == pytest.approx(top[1], abs=TOLERANCE)


def test_mixtral_compiled(checkpoint, tmp_path):
    """Dynamo traces our taps, and the shadow reuses the compiled model. This one routes to one."""
    # Dynamo without Inductor, which needs a C++ compiler; benchmarks/gpu/correctness.py runs both.
    env = {"VLLM_CPU_CI_ENV": "1", "VLLM_CACHE_ROOT": str(tmp_path), "TORCH_LOGS": "graph_code"}
    with serve(checkpoint("mixtral"), *METHODS, "-cc.mode=3", env=env) as server:
        assert "torch.ops.vllm.eaacd_tap" in server.log()
        assert_family_matches(server, checkpoint("mixtral"))
        response = server.post(
            "/v1/completions", prompt="a", vllm_xargs={"eaacd_experts": "routed"}
        )
        assert response.status_code == 400
        assert "routes to a single expert" in response.text


@pytest.fixture(scope="module")
def llama_moe(checkpoint):
    """With the flag, and without it."""
    with serve(checkpoint("llama-moe"), *METHODS) as ours, serve(checkpoint("llama-moe")) as stock:
        yield ours, stock


def test_llama_moe(llama_moe, checkpoint):
    ours, stock = llama_moe
    assert_family_matches(ours, checkpoint("llama-moe"))
    reference = Reference(checkpoint("llama-moe"))
    assert_matches_reference(stock, reference, random_prompt(50), {"decoding": "plain"})


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3, "top_p": 0.9}], ids=str)
def test_plain_equals_a_server_without_the_flag(llama_moe, sampling):
    ours, stock = llama_moe
    request = {"max_tokens": 16, "logprobs": 5, "prompt_logprobs": 5, **sampling}
    expected = stock.complete(random_prompt(51), **request)
    assert ours.complete(random_prompt(51), {"decoding": "plain"}, **request) == expected
    assert ours.complete(random_prompt(51), **request) != expected


@pytest.mark.parametrize("stream", [False, True])
def test_without_the_flag_our_methods_are_refused_and_nothing_else_changes(llama_moe, stream):
    _, stock = llama_moe
    for method, status in (("eaacd", 400), ("temper", 400), ("plain", 200), ("theirs", 200)):
        xargs = {"decoding": method}
        response = stock.post("/v1/completions", prompt="a", stream=stream, vllm_xargs=xargs)
        assert response.status_code == status
    for key, mode in (("grounding", "withhold"), ("grounding", "report"), ("risk", "decline")):
        for value, status in ((mode, 400), ("off", 200), ("theirs", 200)):
            body = {"prompt": "a", "max_tokens": 1, "stream": stream, "vllm_xargs": {key: value}}
            assert stock.post("/v1/completions", **body).status_code == status
    assert stock.post("/v1/completions", prompt="a", decoding="eaacd").status_code == 400
    scoring = {"query": "a", "items": ["b"], "label_token_ids": [1, 2]}
    for xargs, status in (({"decoding": "dola"}, 400), ({"eaacd_beta": 2}, 200)):
        assert stock.post("/generative_scoring", **scoring, vllm_xargs=xargs).status_code == status
    assert stock.http.get("/v1/decoding").status_code == 404
    assert "eaacd_" not in stock.http.get("/metrics").text


def digest(names):
    return hashlib.sha256("\n".join(sorted(names)).encode()).hexdigest()


def test_fixtures_have_every_published_tensor_name(tmp_path):
    """So the loaders that the tests above check meet no other name in the real checkpoints.

    The digests are of the names in the weight indexes of Qwen1.5-MoE-A2.7B (4,659) and
    LLaMA-MoE-v1-3_5B-2_8 (1,091).
    """
    qwen = build_checkpoint("qwen", tmp_path / "qwen", num_hidden_layers=24, num_experts=60)
    with safe_open(qwen / "model.safetensors", "pt") as tensors:
        names = tensors.keys()
    assert digest(names) == "ad14a9de5b86b8dc34d2a52151bfdb4f739caa0c8f05b9bd7a90bc4209a604e4"

    sizes = {"num_hidden_layers": 32, "num_experts": 8, "size_experts": [[8] * 8] * 32}
    llama = build_checkpoint("llama-moe", tmp_path / "llama", **sizes)
    names = torch.load(llama / "pytorch_model.bin").keys()
    assert digest(names) == "f6357d2f47e085f7546df7db134427ee36100793b5499dbe17d05b4ef901bacf"

    published = LlamaMoEConfig(**json.loads((SHAPES / "llama-moe/config.json").read_text()))
    published.check_supported()
    assert published.moe_tensor_names() == {n for n in names if ".mlp." in n and "noise" not in n}
    assert (published.expert_sizes(31), published.score_scale(31)) == ([1376] * 8, 4.0)
