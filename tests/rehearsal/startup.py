"""Starts vLLM's own engine, worker and runner on the fake GPU, and serves a few requests."""

import itertools
import json
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from tests.rehearsal.cards import CARDS
from tests.rehearsal.cases import FEATURES
from tests.support.shapes import SHAPES, with_number_tokenizer


@dataclass
class Report:
    error: str | None = None
    attention: str = ""
    moe: tuple = ()  # each layer's kernel
    routes: set = field(default_factory=set)  # the experts per token that the last layer ran with
    graphs: int = 0
    left_to_others: float = 0  # bytes of the card that vLLM may not use
    held: int = 0  # bytes, besides the KV cache
    kv_cache: int = 0
    kv_cache_asleep: int | None = None
    kernels: list = field(default_factory=list)  # ours: one launch of each variant
    late_kernels: list = field(default_factory=list)  # those first launched by a request
    steps: dict = field(default_factory=dict)  # by method: the launches of one decode step
    waits: dict = field(default_factory=dict)  # the same: how often the host waited, in all steps
    seconds: float = 0  # of one core

    def extra_operations(self, step):
        """Those that a plain step does not launch, apart from a second forward pass."""
        ours, plain = (sum(not x.in_forward for x in self.steps[name]) for name in (step, "plain"))
        return ours - plain


def processes(count):
    """Each runs one case, since the fake GPU cannot be taken out again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.rehearsal.fake_gpu.machine"])
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def rehearse(case, folder):
    """Caches go in `folder`, and the log in a file there."""
    from tests.rehearsal.fake_gpu import machine

    report, began = Report(), time.process_time()
    with open(folder / f"{case}.log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        device = machine.insert(CARDS[case.card], folder)
        if case.fault:
            case.fault()
        _watch_routes(case, report)
        engine = _start(case, folder)
        _describe(engine, device, report)
        if case.feature == "sleep":
            engine.sleep()
            report.kv_cache_asleep = device.memory.mapped
            engine.wake_up()
        at_start = len(device.kernels)
        _serve(engine, device, case, report)
        report.kernels = list(device.kernels.values())
        report.late_kernels = report.kernels[at_start:]
    except (Exception, SystemExit):
        report.error = traceback.format_exc()
    report.seconds = time.process_time() - began
    return report


def _watch_routes(case, report):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    run = RoutedExperts.forward_modular

    def watched(layer, x, topk_weights, topk_ids, *args, **kwargs):
        if f".{case.layers - 1}." in layer.layer_name:
            report.routes.add(topk_ids.shape[1])
        return run(layer, x, topk_weights, topk_ids, *args, **kwargs)

    RoutedExperts.forward_modular = watched


def _read_nothing():
    """The fake GPU sends no values, so the observers' work in the API process is left out."""
    from eaacd_vllm.api.requests import engine_hooks
    from eaacd_vllm.observers import channel
    from eaacd_vllm.observers.grounding.observer import Grounding

    channel.unpack = lambda packed, observers: ([packed.numpy()] * observers, None)
    engine_hooks.collect_offline = lambda request, output: output
    Grounding.start = lambda self, device: None


def _start(case, folder):
    from vllm import EngineArgs
    from vllm.config import CompilationMode, CUDAGraphMode
    from vllm.plugins import load_general_plugins
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    from tests.rehearsal.fake_gpu import verdicts
    from tests.support.grounding import probe_config
    from tests.support.risk import risk_file

    load_general_plugins()
    model, options = SHAPES / case.shape, {}
    published = json.loads((model / "config.json").read_text())
    fewer_layers = {"num_hidden_layers": case.layers}
    if "first_k_dense_replace" in published:
        fewer_layers["first_k_dense_replace"] = 1
    if "full_attention_interval" in published:  # the fake GPU lacks the recurrent layers' kernel
        fewer_layers["layer_types"] = ["full_attention"] * case.layers
    if case.shadow != "query":
        options["eaacd_shadow"] = case.shadow
    if "cd" in (case.decoding or "").split(","):
        options["cd_amateur"] = str(SHAPES / "qwen-amateur")
    if case.risk:
        weights = np.ones(published["hidden_size"])
        model = with_number_tokenizer(model, folder / str(case))  # sentences need a tokenizer
        options["risk_model"] = risk_file(folder, model, "plain", weights)
        options |= probe_config(folder, model, weights)
        _read_nothing()
    config = EngineArgs(
        model=str(model),
        decoding=case.decoding,
        decoding_config=options or None,
        tensor_parallel_size=case.ranks,
        enable_expert_parallel=case.expert_parallel,
        kv_cache_dtype=case.kv_cache_dtype,
        max_num_seqs=case.max_num_seqs,
        skip_tokenizer_init=not case.risk,
        load_format="dummy",
        hf_overrides=fewer_layers,
        **FEATURES.get(case.feature, {}),
    ).create_engine_config(UsageContext.OPENAI_API_SERVER)
    # Only now, so that all which follows from compiling by default has been decided.
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    sizes = compilation.decode_cudagraph_capture_request_sizes  # vLLM's own graphs, not ours
    sizes[:] = sorted({1, 8, 64, max(sizes)} & {*sizes})
    prefills = compilation.prefill_cudagraph_capture_token_sizes
    compilation.cudagraph_capture_sizes = sorted({*sizes, *prefills})
    verdicts.install()
    return LLMEngine(config, UniProcExecutor, log_stats=False)


def _describe(engine, device, report):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from eaacd_vllm.engine.taps import attention_layers

    runner = engine.model_executor.driver_worker.worker.model_runner
    attention = {layer.attn_backend.get_name() for layer in attention_layers(runner.get_model())}
    report.attention = ", ".join(sorted(attention))
    moe = [module for module in runner.get_model().modules() if isinstance(module, RoutedExperts)]
    report.moe = tuple(type(m.quant_method.moe_kernel.fused_experts).__name__ for m in moe)
    report.graphs = len(device.graphs)
    share = engine.vllm_config.cache_config.resolved_gpu_memory_utilization
    report.left_to_others = (1 - share) * device.memory.total
    report.held, report.kv_cache = device.memory.reserved(), device.memory.mapped


def _serve(engine, device, case, report):
    from vllm import SamplingParams

    names = itertools.count()

    def add(options, length=40, tokens=3, **params):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, extra_args=options, **params)
        name = next(names)
        engine.add_request(str(name), {"prompt_token_ids": [2 + name] * length}, params)

    def finish():
        steps = []
        while engine.has_unfinished_requests():
            device.launches.clear()
            engine.step()
            steps.append(tuple(device.launches))
        return steps

    if case.decoding is None:
        add(None, tokens=6, temperature=0)
        report.steps["plain"] = finish()[2]
        return
    names_offered = ("plain", *case.decoding.split(","))
    methods = [{"decoding": name, "passage_tokens": [0, 1]} for name in names_offered]
    methods += [{"decoding": "plain", "risk": "report"}] * case.risk
    for options in methods:
        name, device.waits = options.get("risk", options["decoding"]), 0
        add(options, tokens=6, temperature=0)
        report.steps[name], report.waits[name] = finish()[2], device.waits
    if case.risk:
        device.waits = 0
        add(methods[0] | {"grounding": "report"}, tokens=6, temperature=0)
        report.steps["grounding"], report.waits["grounding"] = finish()[2], device.waits
    device.skips = True
    add(methods[1], tokens=6, temperature=0)
    report.steps["skipped"] = finish()[2]
    add(methods[1], tokens=6, temperature=0.7)
    report.steps["skipped sample"] = finish()[2]
    device.skips = False
    for name, options in (("top-p", methods[1]), ("plain top-p", methods[0])):
        device.waits = 0
        add(options, tokens=6, temperature=0.7, top_p=0.9)
        report.steps[name], report.waits[name] = finish()[2], device.waits
    for options in methods:  # sizes and lengths that start-up had no reason to pick
        for requests, length in ((3, 1), (7, 21), (37, 5), (1, 1500)):
            for _ in range(requests):
                add(options, length, tokens=2, temperature=0.7 * (requests == 7))
            finish()
    others = [{"eaacd_shadow": "none"}, {"eaacd_groups": 5}, {"plausibility": 0.2}]
    for options in methods + others:
        add(options, 19, temperature=0)
        add(options, 11, prompt_logprobs=1, logprobs=1)
    finish()
