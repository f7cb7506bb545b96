"""A vLLM that is not what `upstream/patches.py` expects is refused at start-up, by name."""

import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch

import eaacd_vllm
from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream import patching
from eaacd_vllm.upstream.patches import PATCHES
from tests.support.offline import offline
from tests.support.server import INTERPRETER, environment

NAMED = [name for name, entry in PATCHES.items() if ":" in entry.targets[0]]


def with_another_parameter(function):
    return lambda novelty, *args, **kwargs: function(novelty, *args, **kwargs)


@pytest.fixture(autouse=True)
def registered():
    eaacd_vllm.register()


@pytest.mark.parametrize("name", NAMED)
def test_each_target_fits_until_its_signature_changes(monkeypatch, name):
    patching.check(name)
    owner, _, attribute = PATCHES[name].targets[0].replace(":", ".").rpartition(".")
    if PATCHES[name].parameters == "...":
        monkeypatch.delattr(resolve_name(owner), attribute)
    else:
        monkeypatch.setattr(resolve_name(owner), attribute, with_another_parameter(print))
    with pytest.raises(UserError, match=f"the patch {name} .*{attribute}"):
        patching.check(name)


@pytest.mark.parametrize(
    ("owner", "attribute", "name"),
    [
        ("engine.logprobs.LogprobsProcessor", "update_from_output", "read_observers_numbers"),
        ("worker.cpu.model_runner.CPUModelRunner", "sample", "sample_with_methods"),
    ],
    ids=["in the API process", "in the worker"],
)
def test_a_changed_signature_stops_the_start(checkpoint, monkeypatch, owner, attribute, name):
    kind = resolve_name(f"vllm.v1.{owner}")
    monkeypatch.setattr(kind, attribute, with_another_parameter(getattr(kind, attribute)))
    refused = pytest.raises(UserError, match=rf"the patch {name} expects .* it takes \(novelty")
    with refused, offline(checkpoint("granite"), "eaacd"):
        pass


def test_a_renamed_method_cannot_skip_the_self_check(checkpoint, monkeypatch):
    monkeypatch.delattr("vllm.v1.worker.gpu_worker.Worker.extend_kv_cache")
    refused = pytest.raises(UserError, match="check_after_cache_growth needs worker.extend_kv")
    with refused, offline(checkpoint("granite"), "eaacd"):
        pass


def test_the_table_has_every_override():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    from eaacd_vllm.engine.runner import DecodingRunner
    from eaacd_vllm.engine.worker import DecodingWorker

    listed = {target.removeprefix("gpu_") for entry in PATCHES.values() for target in entry.targets}
    roles = {"runner": (DecodingRunner, GPUModelRunner), "worker": (DecodingWorker, Worker)}
    for role, (ours, stock) in roles.items():
        overrides = {name for name in vars(ours) if hasattr(stock, name) and "__" not in name}
        assert overrides and {f"{role}.{name}" for name in overrides} <= listed


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM's own platform is in use")
def test_the_interpreters_top_k_is_patched_where_vllm_looks_it_up():
    code = """
import torch
from vllm.platforms import current_platform
from vllm.v1.sample.ops import topk_topp_sampler as sampler

current_platform.import_kernels()
current_platform.register_triton_kernel_overrides()
calls, stock = [], sampler.apply_top_k_top_p_pytorch
sampler.apply_top_k_top_p_pytorch = lambda *args, **kw: calls.append(kw) or stock(*args, **kw)
kept = sampler.apply_top_k_top_p(torch.randn(16, 99), torch.full((16,), 3), None).isfinite()
assert calls == [{}] and (kept.sum(-1) == 3).all(), calls
"""
    run = subprocess.run([sys.executable, "-c", code], env=environment(INTERPRETER), text=True)
    assert run.returncode == 0
