"""vLLM's GPU runner with our Triton kernels: on the GPU if there is one, else interpreted."""

import pytest
import torch

from tests.support.compare import (
    EAACD_CASES,
    assert_flattening_matches,
    assert_matches_reference,
    assert_trace_matches,
    label,
    random_prompt,
)
from tests.support.plugins import plugged
from tests.support.reference import Reference
from tests.support.server import INTERPRETER, serve

pytestmark = pytest.mark.slow

PROMPT = random_prompt(30, 12)  # the interpreter takes most of a second for each row


@pytest.fixture(scope="module", params=["qwen-small", "granite"])
def served(request, checkpoint, tmp_path_factory):
    path = checkpoint(request.param)
    on_gpu = torch.cuda.is_available()
    with serve(
        path,
        *("--decoding", "eaacd,scmoe,dola", "--dtype", "float32", "--max-model-len", 64),
        *("--max-num-batched-tokens", 8, "--max-num-seqs", 4, "--kv-cache-memory-bytes", 2**22),
        *("--logits-processors", "tests.support.processor:OnlyOneToken"),
        env=plugged(tmp_path_factory.mktemp("path"), {})
        | ({"VLLM_GPU_SYNC_CHECK": "error"} if on_gpu else INTERPRETER),
    ) as server:
        assert "kernels Triton" in server.log()
        yield server, Reference(path)


def scaled(options):
    """The shared cases, for a short prompt."""
    return {"eaacd_beta": 1.5} | options | ({"score_from": 9} if "score_from" in options else {})


@pytest.mark.parametrize("options", [*EAACD_CASES, {"decoding": "scmoe"}], ids=label)
def test_scores_and_samples_match_the_reference(served, options):
    assert_matches_reference(*served, PROMPT, scaled(options), new_tokens=2)


@pytest.mark.parametrize("flatten", ["auto", "on", "off"])
def test_flattening_of_sampled_tokens(served, flatten):
    assert_flattening_matches(*served, PROMPT[:3], flatten, temperature=0.7)


def test_top_k_of_one_is_greedy(served):
    server, _ = served
    greedy, sampled = (
        server.complete([[token] for token in PROMPT[:2]], {"decoding": "plain"}, **body)
        for body in ({}, {"temperature": 2, "top_k": 1, "top_p": 0.9})
    )
    assert [c["token_ids"] for c in sampled] == [c["token_ids"] for c in greedy]


def test_the_fixture_tells_the_shadows_apart(served):
    _, reference = served
    query, reencode = (
        reference.steps(PROMPT, scaled({"eaacd_shadow": s})) for s in ("query", "reencode")
    )
    assert sum(bool(step.trace["masked_positions"]) for step in query) > len(PROMPT) / 2
    assert (
        max(abs(a.logprobs - b.logprobs).max() for a, b in zip(query, reencode, strict=True)) > 0.05
    )


def test_three_rows_padded_to_four_with_traces(served):
    server, reference = served
    prompts, options = [PROMPT[:2], PROMPT[2:5], PROMPT[5:8]], scaled({})
    choices = server.complete(prompts, options, "/v1/decoding/explain", max_tokens=3)
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_trace_matches(reference, prompt, choice, options)


def test_cut_off_with_constraints(served):
    server, reference = served
    options = {"plausibility": 0.9}
    (choice,) = server.complete(
        PROMPT[:4], options, max_tokens=2, allowed_token_ids=[15, 16, 70],
        structured_outputs={"regex": "[0-9]+"},
    )  # fmt: skip
    steps = reference.steps(PROMPT[:4] + choice["token_ids"][:1], options, 3, allowed=[15, 16])
    assert choice["token_ids"] == [15 + step.logits[15:17].argmax() for step in steps]


def test_cut_off_is_taken_after_biases_and_custom_processors(served):
    server, reference = served
    options, prompt = {"decoding": "scmoe", "plausibility": 1}, PROMPT[:2]
    z = reference.steps(prompt, {"decoding": "plain"})[-1].plain
    worst, *_, second, best = z.argsort().tolist()
    for more, body, token in (
        ({"only_token": worst}, {}, worst),
        ({}, {"logit_bias": {worst: 100}}, worst),
        ({}, {"logit_bias": {best: -100}}, second),
    ):
        (choice,) = server.complete(prompt, options | more, max_tokens=1, **body)
        assert choice["token_ids"] == [token]
