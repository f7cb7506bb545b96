"""Faults that show only once the model is loaded. Each is planted, and must stop the start.

Those that need graphs are in rehearsal/test_planted.py.
"""

import dataclasses
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch

import eaacd_vllm
from eaacd_vllm.errors import UserError
from tests.support import uneven_ranks
from tests.support.checkpoints import HIDDEN, build_checkpoint
from tests.support.offline import offline
from tests.support.plugins import plugged
from tests.support.server import serve

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    eaacd_vllm.register()


def load(model, decoding="eaacd", dtype="float32", **more):
    from vllm import LLM

    return LLM(str(model), decoding=decoding, kv_cache_memory_bytes=2**24, dtype=dtype, **more)


each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def test_a_healthy_start_leaves_no_trace(checkpoint):
    from vllm import SamplingParams

    from eaacd_vllm.engine.startup import trial_prompts

    llm = load(checkpoint("granite"), "eaacd,scmoe,end")  # too few layers for END to run
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    assert not runner.decoder.counting.shadow_tokens.total()
    assert runner.decoder.sampler.noise_is_known
    assert not runner.req_states.req_id_to_index

    longest = next(iter(trial_prompts._requests(runner).values()))
    assert len(longest.block_ids[0]) >= 3
    prompt = {"prompt_token_ids": longest.prompt_token_ids}
    first, again = (llm.generate(prompt, SamplingParams(max_tokens=1))[0] for _ in range(2))
    assert first.num_cached_tokens == 0 < again.num_cached_tokens


def test_the_smallest_engine_is_checked_too(checkpoint, caplog):
    load(checkpoint("granite"), max_model_len=4, max_num_batched_tokens=1, max_num_seqs=1)
    assert "relative errors: shadow" in caplog.text


@each_dtype
def test_a_shadow_that_reads_the_wrong_blocks(checkpoint, monkeypatch, dtype):
    from eaacd_vllm.engine.side_passes.kv import Caches

    table = Caches._table
    monkeypatch.setattr(Caches, "_table", lambda *args: table(*args).roll(1, 1))
    with pytest.raises(UserError, match=r"'shadow' failed.* error is \d"):
        load(checkpoint("granite"), dtype=dtype)


@each_dtype
@pytest.mark.parametrize(
    ("model", "family", "scale"),
    [
        ("granite", "GraniteMoeForCausalLM", "residual_scale"),
        ("llama-moe", "LlamaMoEForCausalLM", "output_scale"),
    ],
)
def test_a_family_without_its_scale(checkpoint, monkeypatch, model, family, scale, dtype):
    from eaacd_vllm.models import FAMILIES

    monkeypatch.setitem(FAMILIES, family, dataclasses.replace(FAMILIES[family], **{scale: None}))
    with pytest.raises(UserError, match=r"'experts' failed.* error is \d.* not one that we know"):
        load(checkpoint(model), dtype=dtype)


@pytest.mark.parametrize(
    ("name", "backend"), [("granite", "TRITON_ATTN"), ("deepseek-v3", "TRITON_MLA")]
)
def test_advice_on_a_gpu_fits_the_model(checkpoint, monkeypatch, name, backend):
    from eaacd_vllm.engine.startup.checks import CHECKS

    with offline(checkpoint(name), "eaacd") as engine:
        model = engine.llm.llm_engine.model_executor.driver_worker.model_runner.decoder.model
        monkeypatch.setattr(model.head, "weight", SimpleNamespace(is_cuda=True))
        advice = {check.name: check.advice(model) for check in CHECKS}
    assert advice["shadow"] == f"Try --attention-backend {backend}."
    assert "--moe-backend" not in advice["experts"]  # an unquantised last layer has Triton's


def with_wrong_experts(monkeypatch, is_wrong):
    """Doubles our routed mix in each check, counted from 0, for which `is_wrong` holds."""
    from eaacd_vllm.models.final_layer import FinalLayer

    calls, remixed = itertools.count(), FinalLayer.remixed
    monkeypatch.setattr(FinalLayer, "remixed", lambda *a: remixed(*a) * (1 + is_wrong(next(calls))))
    return calls


def test_one_odd_row_does_not_refuse_a_small_engine(checkpoint, monkeypatch, caplog):
    calls = with_wrong_experts(monkeypatch, lambda call: call == 1)  # the one decode row
    load(checkpoint("granite"), max_num_seqs=1)
    assert "self-check passed" in caplog.text
    assert next(calls) == 6  # three draws of a prefill and a decode step


def test_a_fault_in_decoding_alone_is_not_hidden_by_the_prefills_rows(checkpoint, monkeypatch):
    with_wrong_experts(monkeypatch, lambda call: call % 2)
    with pytest.raises(UserError, match="'experts' failed"):
        load(checkpoint("granite"), max_num_seqs=1)


def test_warn_serves_after_a_failure(checkpoint, monkeypatch, caplog):
    with_wrong_experts(monkeypatch, lambda call: True)
    llm = load(checkpoint("granite"), decoding_config={"self_check": "warn"})
    (error,) = (record.getMessage() for record in caplog.records if record.levelname == "ERROR")
    assert "'experts' failed" in error and "answers may be wrong" in error
    assert llm.collective_rpc("self_check_failed") == [True]
    assert llm.generate("abc")[0].outputs[0].token_ids


def test_other_noise_than_the_samplers_only_turns_off_the_sampled_skip(
    checkpoint, monkeypatch, caplog
):
    from vllm import SamplingParams

    from eaacd_vllm.engine.startup import checks

    monkeypatch.setattr(checks, "noise_of", lambda *args, of=checks.noise_of: -of(*args))
    llm = load(checkpoint("granite"))
    sampler = llm.llm_engine.model_executor.driver_worker.model_runner.decoder.sampler
    assert "no sample will skip" in caplog.text
    may_skip = [sampler.reads_one_token(SamplingParams(temperature=t), 0) for t in (0, 1)]
    assert may_skip == [True, False]


def test_a_router_that_is_not_the_models(checkpoint, monkeypatch):
    from eaacd_vllm.models.final_layer import FinalLayer

    def with_the_first_router(self, parts, *args, build=FinalLayer.__init__):
        build(self, parts, *args)
        self.gate = parts.text.model.layers[0].mlp.gate

    monkeypatch.setattr(FinalLayer, "__init__", with_the_first_router)
    with pytest.raises(UserError, match="'experts' failed"):
        load(checkpoint("qwen-small"))


def test_ranks_that_disagree(checkpoint, tmp_path):
    flags = ("--decoding", "eaacd", "--tensor-parallel-size", 2, "--kv-cache-memory-bytes", 2**24)
    env = plugged(tmp_path, uneven_ranks.ENTRY_POINTS)
    with (
        pytest.raises(RuntimeError, match="'ranks' failed.* --disable-custom-all-reduce"),
        serve(checkpoint("qwen-small"), *flags, "--dtype", "float32", env=env),
    ):
        pass


def test_a_model_that_skips_the_taps(checkpoint, monkeypatch):
    """As a graph compiled without them would."""
    from eaacd_vllm.engine import taps

    monkeypatch.setattr(taps._ResidualHook, "__call__", lambda *_: None)
    with pytest.raises(UserError, match="skips eaacd-vllm's taps"):
        load(checkpoint("granite"))


@pytest.mark.parametrize(
    ("decoding", "config", "least"),
    [("dola", None, 2), ("plain", {"risk_layers": [2]}, 32)],
    ids=["a method's, in every step", "an observer's, in the largest step"],
)
def test_a_tap_that_gets_one_ranks_share_of_the_tokens(
    checkpoint, monkeypatch, decoding, config, least
):
    from eaacd_vllm.engine import taps

    def halved(self, norm, args, output, tap=taps._ResidualHook.__call__):
        x = output[1] if isinstance(output, tuple) else args[0]
        rows = x.reshape(-1, HIDDEN)
        tap(self, norm, (rows[: len(rows) // 2] if len(rows) >= least else rows,), None)

    monkeypatch.setattr(taps._ResidualHook, "__call__", halved)
    refused = pytest.raises(UserError, match="only 16 of a step's 32 tokens.* VLLM_RESIDUAL_SP")
    with refused, offline(checkpoint("qwen"), decoding, decoding_config=config):
        pass


def test_a_layer_that_hands_its_norm_to_an_all_reduce_is_tapped(checkpoint):
    """As DeepSeek-V3.2 and GLM-5 do on NVIDIA's GPUs. Fake tensors cannot build those."""
    from vllm.forward_context import set_forward_context
    from vllm.models.deepseek_v32.nvidia import model as theirs

    from eaacd_vllm.engine import taps

    llm = load(checkpoint("qwen-small"))
    model = llm.llm_engine.model_executor.driver_worker.model_runner.decoder.model
    norm = model.module.model.layers[-1].post_attention_layernorm
    taps.tap_fused_all_reduces(object.__new__(theirs.DeepseekV32DecoderLayer))
    norm._forward_hooks.clear()  # on one rank, their function would call the norm itself
    x, residual = torch.randn(2, 3, HIDDEN)
    with torch.inference_mode(), set_forward_context(None, model.config):
        theirs.fused_allreduce_rms_norm(x.clone(), residual.clone(), norm)
    torch.testing.assert_close(model.taps.streams[taps.FINAL][:3], x + residual)


def test_an_unknown_cache_layout(checkpoint, monkeypatch):
    from eaacd_vllm.engine.side_passes import kv

    monkeypatch.setattr(kv, "_split", lambda storage: storage.chunk(2, 3))  # a GPU's
    with pytest.raises(UserError, match="cannot read the KV cache of CPU_ATTN"):
        load(checkpoint("granite"))


@pytest.mark.parametrize(("stored", "dtype"), [("fp8_e5m2", "float32"), ("fp8", "bfloat16")])
def test_an_fp8_cache_passes(checkpoint, stored, dtype):
    llm = load(checkpoint("granite"), dtype=dtype, kv_cache_dtype=stored)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    assert runner.decoder.model.attention[0].kv_cache.dtype == torch.uint8


def test_a_query_that_vllm_rounds_too(checkpoint, monkeypatch):
    """As for FlashAttention 3, which takes the query in FP8 and its scale from the layer."""
    from vllm.model_executor.layers.attention import Attention

    from eaacd_vllm.engine.decoder import Decoder

    queries = []

    def attend(stock, layer, query, *args, **kwargs):
        queries.append(query.float() / 4)
        return stock(layer, queries[-1], *args, **kwargs)

    def with_fp8_queries(self, runner, server, build=Decoder.__init__):
        for layer in (m for m in runner.get_model().modules() if isinstance(m, Attention)):
            layer._q_scale_float, layer.impl.supports_quant_query_input = 0.25, True
            layer.query_quant = lambda query, _: ((query * 4).to(torch.float8_e4m3fn), None)
            layer.impl.forward = functools.partial(attend, layer.impl.forward)
        build(self, runner, server)

    monkeypatch.setattr(Decoder, "__init__", with_fp8_queries)
    llm = load(checkpoint("granite"), kv_cache_dtype="fp8")  # its shadow equals the main pass
    model = llm.llm_engine.model_executor.driver_worker.model_runner.decoder.model
    llm.generate("abc")
    assert torch.equal(model.taps.query[: len(queries[-1])], queries[-1])

    # Under vLLM's fuse_attn_quant, the output is in FP8 as well.
    layer, ones = model.attention[-1], torch.ones(1, 2, 32).to(torch.float8_e4m3fn)
    with torch.inference_mode():
        layer.impl.forward(layer, ones, None, None, layer.kv_cache, None, output=ones)
    assert (model.taps.query[0] == 0.25).all()


def test_a_cache_with_a_scale_for_each_head(checkpoint, monkeypatch):
    from eaacd_vllm.engine.decoder import Decoder

    def with_two_scales(self, runner, server, build=Decoder.__init__):
        runner.get_model().model.layers[0].self_attn.attn._k_scale = torch.ones(2)
        build(self, runner, server)

    monkeypatch.setattr(Decoder, "__init__", with_two_scales)
    with pytest.raises(UserError, match="a scale for each head; pass --kv-cache-dtype"):
        load(checkpoint("granite"), kv_cache_dtype="fp8")


def test_a_dense_last_layer(tmp_path):
    with pytest.raises(UserError, match="whose last layer is a mixture of experts"):
        load(build_checkpoint("qwen-small", tmp_path, mlp_only_layers=[1]))


ATTENTION = "model.layers.0.self_attn.attn"
KERNEL = "model.layers.1.mlp.experts.routed_experts.quant_method"


@pytest.mark.parametrize(
    ("decoding", "path", "name", "value", "message"),
    [
        ("eaacd", "logits_processor", "soft_cap", 30.0, "plain linear LM head"),
        ("eaacd", "lm_head", "weight", torch.zeros(1, dtype=torch.int8), "plain linear LM head"),
        ("eaacd", ATTENTION, "kv_cache_dtype", "nvfp4", "cannot read a KV cache in nvfp4"),
        ("eaacd", ATTENTION, "of_a_subclass", True, "cannot read this model's Changed"),
        ("eaacd", ATTENTION, "head_size_v", 16, "keys and values of one size"),
        ("eaacd", f"{ATTENTION}.impl", "alibi_slopes", torch.zeros(4), "ALiBi or soft caps"),
        ("eaacd", f"{ATTENTION}.impl", "logits_soft_cap", 50.0, "ALiBi or soft caps"),
        ("eaacd", KERNEL, "is_monolithic", True, "hides its routing; pass --moe-backend"),
        ("scmoe", KERNEL, "is_monolithic", True, "hides its routing; pass --moe-backend"),
    ],
)
def test_what_a_checkpoint_or_a_kernel_may_turn_out_to_be(
    checkpoint, monkeypatch, decoding, path, name, value, message
):
    from operator import attrgetter

    from eaacd_vllm.engine.decoder import Decoder

    def on_a_changed_model(self, runner, server, build=Decoder.__init__):
        part = attrgetter(path)(runner.get_model())
        if name in vars(part):
            setattr(part, name, value)
        else:
            part.__class__ = type("Changed", (type(part),), {name: property(lambda _: value)})
        build(self, runner, server)

    monkeypatch.setattr(Decoder, "__init__", on_a_changed_model)
    with pytest.raises(UserError, match=message):
        load(checkpoint("qwen-small"), decoding)


@pytest.mark.parametrize(
    ("protocol", "path"),
    [("Sampler", "sampler"), ("InputBatch", "execute_model_state.input_batch")],
)
def test_a_vllm_that_lacks_a_name_we_use(checkpoint, monkeypatch, protocol, path):
    from eaacd_vllm.engine import stock

    monkeypatch.setitem(getattr(stock, protocol).__annotations__, "renamed", int)
    with pytest.raises(UserError, match=f"has no runner.{path}.renamed"):
        load(checkpoint("granite"))


def test_a_method_that_asks_for_more_than_it_declares(checkpoint, monkeypatch):
    from eaacd_vllm.methods.plain import Temper

    monkeypatch.setattr(Temper, "__call__", lambda self, rows, *_: rows.attention())
    with pytest.raises(UserError, match="temper does not declare its attention"):
        load(checkpoint("granite"))
