"""What we cannot serve fails at start-up, in a sentence that says what to change."""

import json
import subprocess

import pytest
import torch

import eaacd_vllm
from eaacd_vllm import cpu
from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream import releases
from tests.support.checkpoints import build_checkpoint
from tests.support.forking import python
from tests.support.server import VLLM, environment, free_port


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    eaacd_vllm.register()


def configure(model, decoding="eaacd", **arguments):
    from vllm import EngineArgs

    return EngineArgs(model=str(model), decoding=decoding, **arguments).create_engine_config()


def load(model):
    from vllm import LLM

    return LLM(str(model), decoding="eaacd", kv_cache_memory_bytes=2**24, dtype="float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"decoding": "scmoe", "speculative_config": {"method": "ngram"}},
            "scmoe does not work with speculative decoding; remove --speculative-config or what "
            "sets it, or give --decoding any of plain, temper, eaacd, cad, dola, end",
        ),
        ({"decoding": "scmoe", "enable_lora": True}, "scmoe .* LoRA; remove --enable-lora"),
        (
            {"enable_lora": True, "decoding_config": {"eaacd_shadow": "reencode"}},
            "reencode does not work with LoRA; use eaacd_shadow=query",
        ),
        ({"pipeline_parallel_size": 2}, "eaacd .* pipeline parallelism.* any of plain, temper.$"),
        ({"data_parallel_size": 2}, "eaacd .* data parallelism over a mixture of experts"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"enable_sleep_mode": True}, "eaacd .* sleep mode.* any of plain, temper.$"),
        ({"decode_context_parallel_size": 2}, "context parallelism"),
        ({"enable_batch_sharded_sampling": True}, "batch-sharded sampling"),
        ({"decoding": "scmoe", "kv_offloading_size": 1}, "scmoe does not work with KV offloading"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"enable_return_routed_experts": True}, "routed experts"),
        ({"ubatch_size": 2}, "micro-batches; remove --ubatch-size"),
        ({"load_format": "ipc_cache"}, "eaacd chooses its own MoE kernel.* --moe-backend"),
        ({"worker_cls": "other.Worker"}, "another worker class"),
        ({"runner": "pooling"}, "pass --runner generate"),
        ({"decoding": None, "decoding_config": {"eaacd_beta": 2}}, "needs --decoding"),
        ({"decoding": "scmoe", "decoding_config": {"scmoe_rank": 99}}, "scmoe_rank must be"),
        ({"decoding_config": {"risk_model": "missing.json"}}, "Cannot read the risk model"),
    ],
    ids=str,
)
def test_unsupported_arguments(checkpoint, arguments, message):
    with pytest.raises(UserError, match=message):
        configure(checkpoint("qwen"), **arguments)


def test_a_feature_that_only_the_finished_configuration_shows(checkpoint, monkeypatch):
    from vllm.config import AuxOutputConfig, VllmConfig

    # Only a GPU's runner has this feature.
    monkeypatch.setattr(VllmConfig, "_validate_model_runner", lambda self: None)
    outputs = AuxOutputConfig(enable_return_routed_experts=True)
    with pytest.raises(UserError, match="returning routed experts"):
        configure(checkpoint("qwen"), aux_output_config=outputs)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}, "lossy"),
        ({"rejection_sample_method": "fly"}, "lossy rejection_sample_method fly"),
    ],
)
def test_speculation_that_changes_the_distribution(checkpoint, monkeypatch, more, message):
    from vllm.config import VllmConfig

    monkeypatch.setattr(VllmConfig, "_validate_model_runner", lambda self: None)  # needs Triton
    drafts = {"method": "ngram", "num_speculative_tokens": 4} | more
    with pytest.raises(UserError, match=message):
        configure(checkpoint("qwen"), speculative_config=drafts)


def test_shared_weights_need_a_named_kernel_only_if_we_would_choose_one(checkpoint):
    for decoding, more in (("eaacd", {"moe_backend": "triton"}), ("dola", {})):
        config = configure(checkpoint("qwen"), decoding, load_format="ipc_cache", **more)
        assert config.parallel_config.worker_cls.startswith("eaacd_vllm.")


def test_the_command_refuses_a_dense_model_in_one_line(checkpoint):
    address = ["--host", "127.0.0.1", "--port", str(free_port())]
    command = [python(), VLLM, "serve", "--decoding", "eaacd", checkpoint("dense"), *address]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    output = run.stdout + run.stderr
    assert run.returncode == 1
    assert "is dense; give --decoding any of temper, cad, cd, dola, end." in output
    assert "Traceback" not in output and "Loading" not in output


@pytest.mark.parametrize(
    ("name", "changes", "decoding", "message"),
    [
        ("dense", {}, "dola,scmoe", "scmoe needs a mixture of experts"),
        ("lfm2", {}, "dola,eaacd", """recurrent layers; pass .*'{"eaacd_shadow": "none"}'"""),
        (
            "lfm2",
            {},
            "cad",
            "recurrent layers; give --decoding any of temper, eaacd, cd, dola, end",
        ),
        ("lfm2", {}, "scmoe", "scmoe needs attention that we can read"),
        ("dense", {"attn_logit_softcapping": 50.0}, "cad", "caps its attention scores"),
        ("dense", {"attention_chunk_size": 512}, "cad", "attends in chunks"),
    ],
)
def test_methods_that_need_what_the_model_lacks(checkpoint, name, changes, decoding, message):
    with pytest.raises(UserError, match=message):
        configure(checkpoint(name), decoding, hf_overrides=changes)


def test_latent_attention_in_float16(checkpoint):
    with pytest.raises(UserError, match="latent attention in float16; pass --dtype bfloat16"):
        configure(checkpoint("deepseek-v3"), dtype="float16")


def test_the_rust_front_end(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(UserError, match="unset VLLM_USE_RUST_FRONTEND"):
        configure(checkpoint("qwen"))


def test_another_vllm_version(checkpoint, monkeypatch):
    monkeypatch.setattr(releases, "version", lambda package: "0.34.1")
    with pytest.raises(UserError, match="works with vLLM 0.35 and 0.36, but 0.34.1 is installed"):
        configure(checkpoint("qwen"))
    assert "eaacd" not in configure(checkpoint("qwen"), None).parallel_config.worker_cls


def test_amateur_with_another_vocabulary(checkpoint, tmp_path):
    larger = build_checkpoint("dense", tmp_path / "larger", vocab_size=300)
    reordered = build_checkpoint("dense", tmp_path / "reordered")
    tokenizer = json.loads((reordered / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (reordered / "tokenizer.json").write_text(json.dumps(tokenizer))
    for amateur in (larger, reordered):
        with pytest.raises(UserError, match="another vocabulary"):
            configure(checkpoint("qwen"), "cd", decoding_config={"cd_amateur": str(amateur)})


def test_risk_model_of_another_model(checkpoint, tmp_path):
    fields = {"version": 1, "model": "other/model", "method": "plain", "intercept": 0, "terms": {}}
    path = tmp_path / "risk.json"
    path.write_text(json.dumps(fields | {"error_rate": 0.1, "threshold": 0.5}))
    with pytest.raises(UserError, match="fitted on other/model"):
        configure(checkpoint("qwen"), decoding_config={"risk_model": str(path)})


def test_a_hub_model_keeps_its_name_offline(tmp_path):
    from eaacd_vllm.models import checkpoint_name

    cached = build_checkpoint("granite", tmp_path / "models--some-org--tiny/snapshots/0da7")
    assert checkpoint_name(configure(cached).model_config) == "some-org/tiny"


def test_the_compile_cache_is_keyed_by_the_taps(checkpoint):
    configs = [configure(checkpoint("qwen"), methods) for methods in (None, "eaacd", "eaacd,dola")]
    stock, eaacd, dola = (config.compile_factors() for config in configs)
    assert stock != eaacd != dola != stock


def test_llama_moe_checkpoint_without_an_expert(tmp_path):
    weights = build_checkpoint("llama-moe", tmp_path) / "pytorch_model.bin"
    tensors = torch.load(weights)
    del tensors["model.layers.1.mlp.calculator.experts.weight_up.2"]
    torch.save(tensors, weights)
    with pytest.raises(UserError, match="lacks model.layers.1.mlp.calculator.experts.weight_up.2"):
        load(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM's own platform is in use")
def test_cpu_platform_needs_no_compiler(checkpoint):
    from vllm.config import CompilationMode

    assert configure(checkpoint("qwen")).compilation_config.mode == CompilationMode.NONE


def test_cpu_platform_steps_aside(monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    monkeypatch.setitem(builtin_platform_plugins, "other", lambda: "other.Platform")
    assert cpu.detect() is None


def test_cpu_platform_warns_about_a_broken_gpu(tmp_path, monkeypatch):
    from vllm import platforms

    (tmp_path / "0000:01:00.0").mkdir()
    for name, value in (("vendor", "0x10de\n"), ("class", "0x030200\n")):
        (tmp_path / "0000:01:00.0" / name).write_text(value)
    warnings = []
    monkeypatch.setattr(platforms, "builtin_platform_plugins", {})
    monkeypatch.setattr(cpu, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(cpu.logger, "warning", warnings.append)
    assert cpu.detect().endswith("TorchCpuPlatform")
    assert "GPU THAT vLLM CANNOT USE" in warnings[0]
