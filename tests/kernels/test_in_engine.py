"""The kernels inside vLLM's GPU runner, seen from within its process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import eaacd_vllm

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
def engine(checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        eaacd_vllm.register()
        from vllm import LLM

        llm = LLM(
            str(checkpoint("mixtral")),
            decoding="eaacd,dola,end,scmoe",
            decoding_config={"max_groups": 3},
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

    monkeypatch.setattr(runner.decoder, "sample", recorded)
    params = SamplingParams(max_tokens=2, extra_args={"eaacd_beta": 0.5, **options})
    llm.generate({"prompt_token_ids": [1, 2, 3, 4]}, params, use_tqdm=False)
    return recorder


@pytest.mark.parametrize("options", [{}, {"eaacd_shadow": "none"}, {"plausibility": 0.1}], ids=str)
def test_a_decode_step_never_waits_and_never_holds_every_experts_logits(
    engine, monkeypatch, options
):
    recorder = record_decode_steps(engine, monkeypatch, **options)
    assert recorder.waits == []
    over_vocabulary = {shape[1] for shape in recorder.shapes if len(shape) == 3 and shape[2] >= 259}
    assert over_vocabulary == {5}  # m + 2 projections; the model has 4 experts


def test_the_recorder_sees_waits(engine, monkeypatch):
    assert record_decode_steps(engine, monkeypatch, eaacd_shadow="reencode").waits


def test_memory_profile_rehearses_every_method(engine):
    _, runner = engine
    runner.decoder.counts.take()
    runner.profile_run()
    counts = runner.decoder.counts.take()
    assert all(counts[name]["lambda"] > 0 for name in ("eaacd", "dola", "end", "scmoe", "temper"))
