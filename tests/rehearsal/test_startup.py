"""Start-up and a few requests, under vLLM's CUDA platform on the fake GPU."""

from collections import Counter

import pytest

from tests.rehearsal import cases, faults

pytestmark = pytest.mark.rehearsal

MIB = 2**20


def each(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=str)


@each(*cases.CASES)
def test_starts_and_decodes_in_graphs(started, show, case):
    report = started(case)
    moe = " then ".join(dict.fromkeys(report.moe))
    row = {"case": str(case), "attention": report.attention, "MoE": moe, "graphs": report.graphs}
    show("Start-ups", row | {"held, MiB": report.held // MIB, "KV, MiB": report.kv_cache // MIB})

    assert report.kv_cache > 0
    for method in {"eaacd", "cad", "scmoe", "cd"} & report.steps.keys():
        passes = [launch for launch in report.steps[method] if launch.in_forward]
        assert "triton::_masked_attention_kernel" in {launch.name for launch in passes}
        assert all(launch.in_graph for launch in passes)


@each(*cases.CASES)
def test_requests_compile_no_kernel(started, case):
    assert started(case).kernels
    assert started(case).late_kernels == []


@each(cases.COSTED, cases.DEFAULT_B200, cases.MARLIN, cases.GPT_OSS, cases.DEEPSEEK)
def test_the_last_layer_runs_each_expert_once(started, case):
    assert 1 in started(case).routes


@each(cases.STOCK)
def test_only_the_last_layer_leaves_vllms_kernel(started, case):
    assert started(case).moe == ("FlashInferCuteDSLSm90Experts",) * 2
    assert started(cases.COSTED).moe == ("FlashInferCuteDSLSm90Experts", "TritonExperts")
    assert started(cases.DEFAULT_B200).moe == ("TrtLlmBf16ExpertsMonolithic", "TritonExperts")


@each(cases.GPT_OSS)
def test_mxfp4_shows_its_routing_in_the_last_layer(started, case):
    assert started(case).moe == ("OAITritonMxfp4ExpertsMonolithic", "OAITritonExperts")


@each(cases.REROUTED_B200)
def test_scmoe_can_reroute_every_layer(started, case):
    assert set(started(case).moe) == {"TrtLlmFp8ExpertsModular"}


@each(cases.MARLIN._replace(max_num_seqs=2, fault=faults.new_stream))
def test_marlin_needs_vllms_capture_stream(started, outcome, case):
    assert set(started(cases.MARLIN).moe) == {"MarlinExperts"}
    assert "Workspace is locked" in outcome(case).error


@each(cases.TWO_H100S._replace(max_num_seqs=2, fault=faults.flat_sums))
def test_a_long_context_must_stay_off_flashinfers_all_reduce(started, outcome, case):
    step = started(cases.TWO_H100S).steps["eaacd"]
    assert "flashinfer::allreduce_fusion" in {launch.name for launch in step}
    assert "40960 exceeds the maximum supported hidden dimension" in outcome(case).error


@each(cases.FUSED_NORMS)
def test_a_norm_that_is_fused_with_an_all_reduce_is_tapped(started, case):
    step = started(case).steps["plain"]
    assert "flashinfer::allreduce_fusion" in {launch.name for launch in step}
    assert "eaacd_vllm.engine.taps._tap" in {launch.origin for launch in step}


@each(cases.COSTED)
def test_flashinfer_never_draws_for_a_request_that_may_skip(started, case):
    def samplers(step):
        names = (launch.name for launch in started(case).steps[step])
        return {name for name in names if "from_" in name or "gumbel" in name}

    assert all(name.startswith("flashinfer::") for name in samplers("plain top-p"))
    assert samplers("plain top-p")
    assert "triton::_gumbel_sample_kernel" in samplers("top-p")
    assert not any(name.startswith("flashinfer::") for name in samplers("top-p"))
    assert started(case).waits["top-p"] == started(case).waits["eaacd"]  # one wait, as if greedy


@each(cases.WITH_RISK)
def test_a_risk_makes_the_host_wait_no_more(started, show, case):
    report = started(case)
    show("A risk", {"extra operations a step": report.extra_operations("report")})
    assert "triton::_token_scores_kernel" in {launch.name for launch in report.steps["report"]}
    assert report.waits["report"] == report.waits["plain"]
    assert report.waits["eaacd"] > report.waits["plain"]  # its skip reads a count


@each(cases.WITH_RISK)
def test_grounding_makes_the_host_wait_no_more(started, show, case):
    report = started(case)
    show("Grounding", {"extra operations a step": report.extra_operations("grounding")})
    assert 0 < report.extra_operations("grounding") <= 10
    assert report.waits["grounding"] == report.waits["plain"]


@each(cases.WITH_RISK)
def test_the_checkers_memory_is_set_aside(started, case):
    assert started(case).left_to_others > 1536 * MIB  # its weights, and its workspace


@each(cases.ADAPTED)
def test_lora_makes_the_host_wait_no_more_while_no_adapter_is_in_use(started, case):
    with_lora, without = (started(one).waits for one in (case, cases.COSTED))
    assert with_lora["eaacd"] - with_lora["plain"] <= without["eaacd"] - without["plain"]


@each(cases.SLEEPING)
def test_observers_work_after_a_sleep(started, case):
    report = started(case)
    assert report.kv_cache_asleep == 0 < report.kv_cache
    assert report.extra_operations("report") > 0 and report.extra_operations("grounding") > 0


@each(cases.DRAFTING)
def test_a_steps_drafts_share_one_shadow_pass(started, case):
    names = [launch.name for launch in started(case).steps["eaacd"]]
    assert names.count("triton::_masked_attention_kernel") == case.layers
    assert any("rejection" in name for name in names)
    assert "triton::_masked_attention_kernel" not in {
        x.name for x in started(case).steps["skipped"]
    }


@each(cases.COSTED)
def test_extra_memory(started, show, case):
    ours, stock = started(case), started(cases.STOCK)
    extra = {"held": ours.held - stock.held, "lost to the KV cache": stock.kv_cache - ours.kv_cache}
    for name, size in extra.items():
        show(f"Costs of {case}", {"count": f"MiB {name}", "value": size // MIB})
    assert 0 < extra["held"] <= 1536 * MIB
    assert extra["lost to the KV cache"] <= 1536 * MIB


@each(cases.COSTED)
def test_extra_operations(started, show, case):
    report = started(case)
    for step in ("eaacd", "skipped"):
        count = report.extra_operations(step)
        show(f"Costs of {case}", {"count": f"operations, {step} step", "value": count})
    profile = Counter(launch.origin for launch in report.steps["eaacd"] if not launch.in_forward)
    assert report.extra_operations("eaacd") <= 70, profile
    assert report.extra_operations("skipped") <= 3
    assert "triton::_masked_attention_kernel" not in {
        x.name for x in report.steps["skipped sample"]
    }
    assert len(report.steps["skipped"]) - len(report.steps["plain"]) <= 3  # so no shadow ran
