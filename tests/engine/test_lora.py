"""Adapters, against reference models that have them merged in."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from eaacd_vllm.engine.adapters import BASE, Adapters
from eaacd_vllm.errors import UserError
from tests.support.compare import assert_steps_match, random_prompt
from tests.support.grounding import expected_score, probe_config
from tests.support.offline import offline
from tests.support.reference import Reference
from tests.support.risk import risk_file

pytestmark = pytest.mark.slow

RANK = 8
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": RANK}
WITH_HEAD = {"lora_target_modules": ["o_proj", "down_proj", "lm_head"]}
ATTENTION = {"lora_target_modules": ["qkv_proj", "o_proj"]}


def adapted(model, folder, number, targets=("q_proj", "v_proj", "o_proj")):
    """A random adapter, and the reference for it."""
    merged, noise = shutil.copytree(model, folder / f"merged{number}"), torch.manual_seed(number)
    tensors, factors = load_file(merged / "model.safetensors"), {}
    for name, weight in tensors.items():
        if name.endswith(tuple(f"{target}.weight" for target in targets)):
            a = torch.randn(RANK, weight.shape[1], generator=noise) / weight.shape[1] ** 0.5
            b = torch.randn(len(weight), RANK, generator=noise) / 4
            weight += b @ a
            prefix = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    save_file(tensors, merged / "model.safetensors", {"format": "pt"})
    (path := folder / f"adapter{number}").mkdir()
    save_file(factors, path / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(f"tuned{number}", number, str(path)), Reference(merged)


def assert_batch_matches(engine, cases, options):
    prompt = random_prompt(60, 20)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, extra_args=options)
    requests, prompts = (
        [request for request, _ in cases],
        [{"prompt_token_ids": prompt}] * len(cases),
    )
    results = engine.llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    for output, (_, reference) in zip(outputs, cases, strict=True):
        steps = reference.steps([*prompt, *output.token_ids[:-1]], options, len(prompt) - 1)
        served = [{t: max(x.logprob, -9999) for t, x in top.items()} for top in output.logprobs]
        assert_steps_match(served, steps)
    assert len({round(output.cumulative_logprob, 3) for output in outputs}) == len(cases)
    return outputs


def test_a_batch_of_two_adapters_and_the_base_model(checkpoint, tmp_path, monkeypatch):
    model = checkpoint("qwen")
    cases = [adapted(model, tmp_path, 1), (None, Reference(model)), adapted(model, tmp_path, 2)]
    config = {"risk_model": risk_file(tmp_path, model, "eaacd")}
    with offline(
        model, "eaacd,cad,dola,end", decoding_config=config, **LORA, **ATTENTION
    ) as engine:
        outputs = assert_batch_matches(engine, cases, {"eaacd_beta": 1.5, "risk": "report"})
        warnings = [output.fields.get("risk_warning", "") for output in outputs]
        assert ["not with tuned" in warning for warning in warnings] == [True, False, True]
        for method in ("cad", "dola", "end", "temper"):
            assert_batch_matches(engine, cases, {"decoding": method, "passage_tokens": [2, 9]})

        # Changing the table waits for a GPU, so steps without an adapter must leave it alone.
        runner = engine.llm.llm_engine.model_executor.driver_worker.model_runner
        adapters = runner.decoder.model.adapters
        monkeypatch.setattr(adapters, "_set", lambda *_: pytest.fail("The table was changed."))
        for method in ("eaacd", "cad"):
            assert_batch_matches(engine, cases[1:2], {"decoding": method, "passage_tokens": [2, 9]})


@pytest.mark.older
def test_observers_and_temper_work_with_an_adapter_on_the_head(checkpoint, tmp_path):
    model = checkpoint("dense")
    tuned = adapted(model, tmp_path, 1, ("o_proj", "down_proj", "lm_head"))
    cases = [tuned, (None, Reference(model))]
    config = probe_config(tmp_path, model)
    with offline(model, "plain", decoding_config=config, **LORA, **WITH_HEAD) as engine:
        assert_batch_matches(engine, cases, {"decoding": "temper"})
        prompt, letters = random_prompt(61, 9), engine.llm.get_tokenizer().encode("abc")
        options = {"grounding": "report", "passage_tokens": [1, 4]}
        params = SamplingParams(max_tokens=5, allowed_token_ids=letters, extra_args=options)
        (result,) = engine.llm.generate({"prompt_token_ids": prompt}, params, lora_request=tuned[0])
    (output,) = result.outputs
    score = expected_score(tuned[1], [*prompt, *output.token_ids], 9, 13)
    assert output.sentences[0]["unsupported"] == pytest.approx(score, rel=1e-3)
    assert "not with tuned1" in output.grounding_warning


def test_a_method_that_reads_the_head_needs_it_left_alone(checkpoint):
    with pytest.raises(UserError, match="cad needs .* --lora-target-modules"):
        offline(checkpoint("dense"), "cad", **LORA, **WITH_HEAD).__enter__()


def test_the_self_check_catches_a_shadow_that_ignores_the_adapter(checkpoint, monkeypatch):
    use = Adapters.use
    monkeypatch.setattr(Adapters, "use", lambda self, adapter, rows: use(self, BASE, rows))
    with pytest.raises(UserError, match="self-check 'shadow' failed"):
        offline(checkpoint("qwen-small"), "eaacd", **LORA, **ATTENTION).__enter__()
