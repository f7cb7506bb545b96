"""The kernels inside vLLM's GPU runner, seen from within its process."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import eaacd_vllm
from tests.support.risk import risk_file

aten = torch.ops.aten
# Each of these makes the host wait for a GPU.
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        indices = args[1] if op.overloadpacket in (aten.index, aten.index_put_) else ()
        if op.overloadpacket in WAITS or any(
            getattr(i, "dtype", None) == torch.bool for i in indices
        ):
            self.waits.append(op)
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


@pytest.fixture
def seeded_on_device():
    """vLLM places its own tensors."""


@pytest.fixture(scope="module")
def engine(checkpoint, tmp_path_factory):
    path = risk_file(tmp_path_factory.mktemp("risk"), checkpoint("mixtral"), "eaacd")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        eaacd_vllm.register()
        from vllm import LLM

        llm = LLM(
            str(checkpoint("mixtral")),
            decoding="eaacd,dola,end,scmoe",
            decoding_config={"max_groups": 3, "risk_model": path},
            dtype="float32",
            max_model_len=16,
            max_num_batched_tokens=4,
            max_num_seqs=2,
            kv_cache_memory_bytes=2**20,
        )
        yield llm, llm.llm_engine.model_executor.driver_worker.model_runner


def record_decode_steps(engine, monkeypatch, **options):
    from vllm import SamplingParams

    llm, runner = engine
    recorder, logits = Recorder(), runner.decoder.sample

    def recorded(*args, **kwargs):
        with recorder:
            return logits(*args, **kwargs)

    def finished(*args, finish=runner.decoder.observing.finish):
        with recorder:
            return finish(*args)

    monkeypatch.setattr(runner.decoder, "sample", recorded)
    monkeypatch.setattr(runner.decoder.observing, "finish", finished)
    options = {"eaacd_beta": 0.5, "eaacd_skip": "off"} | options  # the skip waits once
    params = SamplingParams(max_tokens=2, extra_args=options)
    llm.generate({"prompt_token_ids": [1, 2, 3, 4]}, params, use_tqdm=False)
    return recorder


@pytest.mark.parametrize(
    "options", [{}, {"eaacd_shadow": "none"}, {"plausibility": 0.1}, {"risk": "report"}], ids=str
)
def test_a_decode_step_never_waits_and_never_holds_every_experts_logits(
    engine, monkeypatch, options
):
    recorder = record_decode_steps(engine, monkeypatch, **options)
    assert recorder.waits == []
    over_vocabulary = {shape[1] for shape in recorder.shapes if len(shape) == 3 and shape[2] >= 259}
    assert over_vocabulary == {5}  # m + 2 projections; the model has 4 experts


def test_risks_and_declines_offline(engine):
    from vllm import SamplingParams

    def answer(**options):
        params = SamplingParams(max_tokens=2, temperature=0, logprobs=1, extra_args=options)
        return (
            engine[0].generate({"prompt_token_ids": [1, 2]}, params, use_tqdm=False)[0].outputs[0]
        )

    kept, declined = answer(risk="report"), answer(risk="decline", risk_threshold=0)
    assert 0 < kept.risk == declined.risk < 1
    assert (kept.finish_reason, len(kept.token_ids)) == ("length", 2)
    assert (declined.text, declined.finish_reason) == ("I don't know.", "content_filter")
    assert (declined.token_ids, declined.logprobs, declined.cumulative_logprob) == ([], [], None)


def test_the_recorder_sees_waits(engine, monkeypatch):
    assert record_decode_steps(engine, monkeypatch, eaacd_shadow="reencode").waits


def test_a_cut_off_uses_vllms_grammar_buffers_only_once_a_step(engine, monkeypatch):
    """It has two, and on a GPU the step before may still be reading the other."""
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    llm, runner = engine
    worker = runner.structured_outputs_worker
    monkeypatch.setattr(worker, "apply_grammar_bitmask", Mock(wraps=worker.apply_grammar_bitmask))
    digits, options = StructuredOutputsParams(regex="[0-9]+"), {"plausibility": 1}
    params = SamplingParams(max_tokens=1, structured_outputs=digits, extra_args=options)
    (reply,) = llm.generate({"prompt_token_ids": [1, 2]}, params, use_tqdm=False)
    assert reply.outputs[0].text.isdigit()
    assert worker.apply_grammar_bitmask.call_count == 1


def test_memory_profile_rehearses_every_method(engine, monkeypatch):
    _, runner = engine
    monkeypatch.setattr(runner.decoder.jobs, "contrast", Mock(wraps=runner.decoder.jobs.contrast))
    runner.profile_run()
    ran = {call.args[1][0].request.call.method for call in runner.decoder.jobs.contrast.mock_calls}
    assert ran >= {"eaacd", "dola", "end", "scmoe", "temper"}
