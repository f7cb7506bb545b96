"""A vLLM that is not what `upstream/patches.py` expects is refused at start-up, by name."""

import asyncio
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

import eaacd_vllm
from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream import patching
from eaacd_vllm.upstream.patches import PATCHES
from tests.support.offline import offline

pytestmark = pytest.mark.older

NAMED = [name for name, entry in PATCHES.items() if ":" in entry.targets[0]]
PICKY = [name for name in NAMED if PATCHES[name].parameters != "..."]
PICKY.remove("truncate_in_pytorch")  # its target exists only in vLLM 0.35, with Triton

RUNNER = "worker.cpu.standalone_model_runner.StandaloneCPUModelRunner"
if torch.cuda.is_available():
    RUNNER = "worker.gpu.model_runner.GPUModelRunner"


def with_another_parameter(function):
    return lambda novelty, *args, **kwargs: function(novelty, *args, **kwargs)


@pytest.fixture(autouse=True)
def registered():
    eaacd_vllm.register()


@pytest.mark.parametrize("name", PICKY)
def test_each_target_fits_until_its_signature_changes(monkeypatch, name):
    patching.check(name)
    owner, _, attribute = PATCHES[name].targets[0].replace(":", ".").rpartition(".")
    monkeypatch.setattr(resolve_name(owner), attribute, with_another_parameter(print))
    with pytest.raises(UserError, match=f"the patch {name} .*{attribute}"):
        patching.check(name)


@pytest.mark.parametrize(
    ("owner", "attribute", "name"),
    [
        ("engine.logprobs.LogprobsProcessor", "update_from_output", "read_observers_numbers"),
        (RUNNER, "sample", "sample_with_methods"),
    ],
    ids=["in the API process", "in the worker"],
)
def test_a_changed_signature_stops_the_start(checkpoint, monkeypatch, owner, attribute, name):
    kind = resolve_name(f"vllm.v1.{owner}")
    monkeypatch.setattr(kind, attribute, with_another_parameter(getattr(kind, attribute)))
    refused = pytest.raises(UserError, match=rf"the patch {name} expects .* it takes \(novelty")
    with refused, offline(checkpoint("granite"), "eaacd"):
        pass


@pytest.mark.parametrize(
    "target",
    [
        "entrypoints.serve.engine.serving.BaseServing._extract_prompt_components",
        "entrypoints.serve.engine.serving.BaseServing._maybe_get_adapters",
        "entrypoints.openai.chat_completion.serving.OpenAIServingChat.render_chat_request",
        "parser.abstract_parser.Parser.parse_delta",
    ],
)
def test_a_renamed_method_that_we_only_call_stops_the_start(monkeypatch, target):
    from eaacd_vllm.api.requests import route_hooks

    monkeypatch.delattr(f"vllm.{target}")
    with pytest.raises(UserError, match=f"needs .*{target.rpartition('.')[2]}"):
        route_hooks.patch_routes(decodes=True)


def test_a_renamed_attribute_of_a_route_stops_the_start():
    from eaacd_vllm.upstream import serving

    async def build(engine, state):
        route = SimpleNamespace(
            parser=None, parser_cls=None, enable_auto_tools=False, renderer=None
        )
        state.openai_serving_chat = state.openai_serving_responses = route

    with pytest.raises(UserError, match="has no openai_serving_responses.use_harmony"):
        asyncio.run(serving.check_routes(build, None, SimpleNamespace()))


def test_a_renamed_method_cannot_skip_the_self_check(checkpoint, monkeypatch):
    for owner in ("gpu_worker.Worker", "worker_base.WorkerBase"):
        monkeypatch.delattr(f"vllm.v1.worker.{owner}.extend_kv_cache")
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
