"""Models without experts, or with attention that we cannot read, serve what needs neither."""

import json

import pytest
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from eaacd_vllm.errors import UserError
from tests.support.checkpoints import build_checkpoint
from tests.support.compare import assert_matches_reference, random_prompt
from tests.support.offline import offline
from tests.support.reference import Reference
from tests.support.risk import risk_file
from tests.support.server import serve

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAD = {"decoding": "cad", "passage_tokens": [3, 12]}
NO_SHADOW = {"eaacd_shadow": "none"}


def test_a_real_dense_model():
    reference = Reference(SMOL)
    prompt = AutoTokenizer.from_pretrained(SMOL).encode("Note: Lyon is the capital. The capital is")
    # Its early layers are all as far from the last as can be, which DoLa must still tell apart.
    with offline(SMOL, "cad,dola") as engine:
        for options in ({"decoding": "cad", "passage_tokens": [2, 7]}, {"decoding": "dola"}):
            assert_matches_reference(
                engine, reference, prompt, options, new_tokens=2, most_excused=0
            )
    refusal = f"eaacd needs a mixture of experts, and {SMOL} is dense; give --decoding any of "
    with (
        pytest.raises(UserError, match=refusal + "temper, cad, cd, dola, end"),
        offline(SMOL, "eaacd"),
    ):
        pass


@pytest.mark.parametrize("name", ["qwen3-dense", "gemma"])
def test_dense(checkpoint, name):
    amateur = checkpoint("dense")
    config = {"cd_amateur": str(amateur)}
    reference = Reference(checkpoint(name), amateur)
    others = [{"decoding": method} for method in ("cd", "dola", "end", "temper")]
    with offline(checkpoint(name), "cad,cd,dola,end", decoding_config=config) as engine:
        for options in (CAD, CAD | {"cad_shadow": "reencode"}, *others):
            assert_matches_reference(engine, reference, random_prompt(52), options)


def test_decisions_are_plain_whatever_the_servers_defaults(tmp_path):
    """These defaults would leave at most one label a score, and then withhold it."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)  # each label must be one token
    model = build_checkpoint("qwen3-dense", tmp_path / "model", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    config = {"plausibility": 1, "risk": "decline", "risk_threshold": 0}
    flags = ("--decoding", "dola", "--kv-cache-memory-bytes", 2**26, "--decoding-config")
    options = json.dumps(config | {"risk_model": risk_file(tmp_path, model, "dola:plausibility=1")})
    with serve(model, *flags, options) as server:
        question = {"type": "predicate", "instructions": "Is it?"}
        reply = server.post("/v1/decisions", input="Hello", questions=[question])
        assert 0 < reply.raise_for_status().json()["answers"][0]["probability"] < 1
        asked = server.metric("eaacd_requests_total")
        assert server.metric("eaacd_requests_total", method="plain") == asked == 1


def test_the_skips_bound_takes_each_norms_own_gains():
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    from eaacd_vllm.models.parts import rms_gains

    with set_current_vllm_config(VllmConfig()):
        for norm in (RMSNorm(8), GemmaRMSNorm(8)):
            norm.weight.data = torch.linspace(-1, 2, 8)
            torch.testing.assert_close(rms_gains(norm), norm.forward_native(torch.ones(1, 8))[0])
    assert rms_gains(torch.nn.LayerNorm(8)) is None


def test_a_hybrid_serves_what_needs_no_shadow(checkpoint):
    from vllm.exceptions import VLLMValidationError

    amateur = checkpoint("dense")
    config = NO_SHADOW | {"cd_amateur": str(amateur)}
    reference = Reference(checkpoint("lfm2"), amateur)
    with offline(checkpoint("lfm2"), "eaacd,end,cd", decoding_config=config) as engine:
        for shadow in ("query", "reencode"):
            with pytest.raises(
                VLLMValidationError, match="recurrent layers; use eaacd_shadow=none"
            ):
                engine.complete(random_prompt(53), {"eaacd_shadow": shadow})
        for options in (NO_SHADOW, {"decoding": "end"}, {"decoding": "cd"}):
            assert_matches_reference(engine, reference, random_prompt(53), options)


def test_a_multimodal_model_serves_text_alone(checkpoint, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(checkpoint("gemma"))
    vision = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = Gemma3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=False)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(build_checkpoint("gemma", tmp_path))
    reference = Reference(checkpoint("gemma"))
    with offline(tmp_path, "dola,cad", language_model_only=True) as engine:
        for options in ({"decoding": "dola"}, CAD):
            assert_matches_reference(engine, reference, random_prompt(55), options)


def test_layers_that_we_cannot_read(tmp_path):
    """OLMo 2 has its norms after each block, so none of them is given the residual stream."""
    path = build_checkpoint("olmo2", tmp_path)
    with (
        pytest.raises(UserError, match="has no input_layernorm; offer only cad, cd or temper"),
        offline(path, "dola"),
    ):
        pass
    with offline(path, "cad") as engine:
        assert engine.complete(random_prompt(54), CAD, max_tokens=1)[0]["token_ids"]
