"""Data and pipeline parallelism, a KV connector, and an LM head that is not linear."""

import json

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig

from tests.support.checkpoints import build_checkpoint
from tests.support.compare import assert_matches_reference, assert_trace_matches, random_prompt
from tests.support.grounding import expected_score, probe_config
from tests.support.offline import offline
from tests.support.reference import Reference
from tests.support.risk import assert_risks_agree, risk_file
from tests.support.server import serve

pytestmark = pytest.mark.slow

PROMPT = random_prompt(70, 40)
CAD = {"decoding": "cad", "passage_tokens": [2, 9]}
GROUNDING = {"grounding": "report", "passage_tokens": [1, 4]}
LETTERS = list(range(64, 90))  # a to z


def observers(folder, model):
    return {"risk_model": risk_file(folder, model, "plain")} | probe_config(folder, model)


@pytest.mark.parametrize(
    ("name", "flag", "methods"),
    [
        ("qwen3-dense", "--data-parallel-size", [CAD, {"decoding": "dola"}, {"decoding": "end"}]),
        ("qwen3", "--data-parallel-size", [{"decoding": "end"}]),
        ("qwen-small", "--pipeline-parallel-size", []),
    ],
    ids=["data, dense", "data, MoE", "pipeline"],
)
def test_two_ranks(checkpoint, tmp_path, name, flag, methods):
    model, offered = checkpoint(name), ["plain", *(options["decoding"] for options in methods)]
    reference, engines = Reference(model), ("0", "1") if "data" in flag else ("0",)
    with serve(
        model,
        *("--decoding", ",".join(offered), flag, 2, "--api-server-count", 1),
        *("--decoding-config", json.dumps(observers(tmp_path, model))),
        *("--max-num-seqs", 4, "--max-num-batched-tokens", 32, "--kv-cache-memory-bytes", 2**24),
        # Any value lets two ranks share a memory node; 0 also leaves their threads unpinned.
        env={"OMP_NUM_THREADS": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"},
    ) as server:
        samples = set()  # first, while the ranks' random states are as start-up left them
        for engine in engines:
            server.http.headers["X-data-parallel-rank"] = engine
            (choice,) = server.complete(PROMPT, temperature=2, max_tokens=16)
            samples.add(tuple(choice["token_ids"]))
        assert len(samples) == len(engines)
        for engine in engines:
            server.http.headers["X-data-parallel-rank"] = engine
            assert_trace_matches(
                reference, PROMPT, assert_risks_agree(server, PROMPT, {}), {"decoding": "plain"}
            )
            (choice,) = server.complete(PROMPT, GROUNDING, allowed_token_ids=LETTERS)
            score = expected_score(reference, PROMPT + choice["token_ids"], 40, 43)
            assert choice["sentences"][0]["unsupported"] == pytest.approx(score, rel=1e-3)
            for options in [*methods, {"decoding": "temper"}]:
                assert_matches_reference(server, reference, PROMPT, options)
            assert server.metric("vllm:generation_tokens_total", engine=engine) > 0
        assert server.metric("eaacd_tokens_total", method="temper") == 4 * len(engines)
        assert server.metric("eaacd_lambda_total", method="temper") > 0


def test_a_kv_connector_never_hears_of_a_shadow(checkpoint, tmp_path, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    saves, model = [], checkpoint("qwen3")

    def counted(self, layer, cache, metadata, save=ExampleConnector.save_kv_layer, **more):
        saves.append(type(metadata).__module__)
        save(self, layer, cache, metadata, **more)

    monkeypatch.setattr(ExampleConnector, "save_kv_layer", counted)
    store = {"shared_storage_path": str(tmp_path / "store")}
    connector = KVTransferConfig(
        kv_connector="ExampleConnector", kv_role="kv_both", kv_connector_extra_config=store
    )
    flags = {"enable_prefix_caching": False, "max_num_batched_tokens": 64}
    with offline(
        model,
        "plain,eaacd,cad,end",
        decoding_config=observers(tmp_path, model),
        kv_transfer_config=connector,
        **flags,
    ) as engine:
        options = GROUNDING | {"decoding": "eaacd", "eaacd_beta": 1.5}
        params = SamplingParams(temperature=0, logprobs=0, max_tokens=6, extra_args=options)
        computed, loaded = (
            engine.llm.generate({"prompt_token_ids": PROMPT}, params)[0] for _ in "ab"
        )
        assert (computed.num_cached_tokens, loaded.num_cached_tokens) == (0, 32)
        first, second = computed.outputs[0], loaded.outputs[0]
        assert second.cumulative_logprob == pytest.approx(first.cumulative_logprob, abs=1e-3)
        for options in ({"decoding": "eaacd", "eaacd_beta": 1.5}, CAD, {"decoding": "end"}):
            assert_matches_reference(engine, Reference(model), PROMPT[:12], options)
    assert saves and all(module.startswith("vllm.") for module in saves)


def test_observers_and_temper_work_with_a_soft_capped_head(tmp_path):
    model = build_checkpoint("gemma", tmp_path / "model", final_logit_softcapping=3.0)
    reference = Reference(model)
    with offline(model, "plain", decoding_config=observers(tmp_path, model)) as engine:
        assert_matches_reference(engine, reference, PROMPT, {"decoding": "temper"})
        options = GROUNDING | {"risk": "report"}
        params = SamplingParams(max_tokens=4, allowed_token_ids=LETTERS, extra_args=options)
        (output,) = engine.llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs
    score = expected_score(reference, [*PROMPT, *output.token_ids], 40, 43)
    assert output.sentences[0]["unsupported"] == pytest.approx(score, rel=1e-3)
    assert 0 < output.risk < 1


def test_a_hybrid_model_withholds_sentences_offline(checkpoint, tmp_path):
    model = checkpoint("lfm2")
    with offline(model, "plain", decoding_config=observers(tmp_path, model)) as engine:
        reported, withheld = (
            engine.llm.generate(
                {"prompt_token_ids": PROMPT},
                SamplingParams(
                    max_tokens=4, allowed_token_ids=LETTERS, extra_args=GROUNDING | more
                ),
            )[0].outputs[0]
            for more in ({}, {"grounding": "withhold", "grounding_threshold": 0})
        )
    score = expected_score(Reference(model), [*PROMPT, *reported.token_ids], 40, 43)
    assert reported.sentences[0]["unsupported"] == pytest.approx(score, rel=1e-3)
    assert (withheld.text, withheld.token_ids) == ("I don't know.", [])
