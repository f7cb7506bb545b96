"""What a risk file accepts: its own shape, its checkpoint and its method."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from eaacd_vllm.errors import UserError
from eaacd_vllm.models.identity import weights_fingerprint
from eaacd_vllm.observers.risk.model import (
    RiskModel,
    RunningFeatures,
    Signals,
    features,
    shaping_options,
)
from eaacd_vllm.options import Options

FIRST = {"version": 1, "model": "/old/granite", "method": "plain", "intercept": 0, "terms": {}}
FIRST |= {"error_rate": 0.1, "threshold": 0.5}
SECOND = FIRST | {"version": 2, "fingerprint": "abc", "terms": {"probe": {"mean": 1, "weight": 2}}}
SECOND |= {"probe": {"layer": 1, "weights": [0.5, -1]}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4, "novelty": 1}, "version"),
        ({"terms": {"moon_phase": {"mean": 0, "weight": 1}}}, "moon_phase"),
        ({"intercept": math.nan}, "intercept"),
        ({"threshold": 2}, "threshold"),
        ({"terms": {}}, "need each other"),
        ({"probe": None}, "need each other"),
        ({"probe": {"layer": -1, "weights": [1]}}, "probe: layer"),
        ({"probe": {"layer": 1, "weights": [1e300]}}, "probe: weights"),
    ],
)
def test_a_file_loads_and_a_bad_one_is_refused(tmp_path, change, message):
    path = tmp_path / "risk.json"
    path.write_text(json.dumps(SECOND), encoding="utf-8-sig")
    assert RiskModel.load(path).probe.weights == [0.5, -1]
    path.write_text(json.dumps(SECOND | change))
    with pytest.raises(UserError, match=f"not a risk model .*{message}"):
        RiskModel.load(path)


@pytest.mark.parametrize(
    ("fit", "answer", "cause"),
    [
        ({}, (0, False, 10**6), None),  # an older file was fitted greedily, and knows no length
        ({}, (1, False, 3), "at temperature 0, not 1"),
        ({"version": 3, "temperature": 0.7}, (0.7, False, 3), None),
        ({"version": 3, "temperature": 0.7}, (0, False, 3), "at temperature 0.7, not 0"),
        ({"version": 3, "temperature": 0.7}, (0.7, True, 3), "without top_k"),
        ({"version": 3, "longest_answer": 24}, (0, True, 30), None),
        ({"version": 3, "longest_answer": 24}, (0, False, 300), "at most 24 tokens"),
    ],
)
def test_answers_outside_the_fit(fit, answer, cause):
    found = RiskModel.model_validate(SECOND | fit).outside_fit(*answer)
    assert cause in found if cause else found is None


def test_the_features_of_an_answer():
    tally = RunningFeatures()
    tally.add(Signals(-1, 0.2, 0, -0.5, 0.3, 0.1, 4, 2, probe=3))
    tally.add(Signals(-9999, 0.6, 1, -2.5, 0.1, 0.3, 2, 0, probe=-1))
    assert tally.features() == pytest.approx(
        {"mean_logprob": -15.5, "min_logprob": -30, "first_logprob": -1, "log_length": math.log(2)}
        | {"mean_entropy": 0.4, "max_entropy": 0.6, "changed_share": 0.5, "logprob_shift": 14}
        | {"reliability_gap": 0.2, "mean_penalty": 0.2, "high_group_size": 3, "masked_count": 1}
        | {"probe": 1}
    )
    tally.add(Signals(-1, 0.2, 0, -1))
    assert not tally.features().keys() & {"probe", "reliability_gap"}


def test_an_answer_that_cannot_be_judged_has_the_highest_risk():
    model = RiskModel(**SECOND)
    step = {"token_id": 1, "plain_token_id": 1, "logprob": -1, "plain_logprob": -1, "lambda": 0}
    assert model.from_features(features([step | {"probe": 1}])) == 0.5
    assert (
        model.from_features(features([step]))
        == model.from_features(features([step | {"probe": math.nan}]))
        == 1
    )
    assert model.from_features(features([step]) | {"probe": math.nan}) == 1


def test_a_moved_checkpoint_is_accepted_and_another_is_not():
    RiskModel(**SECOND).check_model("/new/place", "abc")
    with pytest.raises(UserError, match="other weights"):
        RiskModel(**SECOND).check_model("/old/granite", "xyz")


def test_version_1_knows_only_a_name_and_says_how_to_vouch_for_a_move():
    RiskModel(**FIRST).check_model("/old/granite", "abc")
    with pytest.raises(UserError, match='add "fingerprint": "abc" to the file'):
        RiskModel(**FIRST).check_model("/new/granite", "abc")
    RiskModel(**FIRST, fingerprint="abc").check_model("/new/granite", "abc")


@pytest.mark.parametrize("recorded", [True, False], ids=["version 2", "version 1"])
@pytest.mark.parametrize(
    ("method", "fitted", "change", "cause"),
    [
        ("plain", {}, {"decoding": "dola"}, "of plain, not dola"),
        ("plain", {}, {"plausibility": 0.1}, "plausibility=0"),
        ("plain", {}, {"eaacd_beta": 5, "score_from": 3, "risk_threshold": 0.1}, None),
        ("dola", {}, {"plausibility": 0.1}, None),  # its default
        ("eaacd:beta=2", {"eaacd_beta": 2}, {"eaacd_skip": "off"}, None),
        ("eaacd:beta=2", {"eaacd_beta": 2}, {"eaacd_beta": 3}, "eaacd_beta=2"),
        ("cad:alpha=adaptive", {"cad_alpha": "adaptive"}, {"cad_alpha": 1}, "cad_alpha=adaptive"),
    ],
)
def test_other_answers_than_it_was_fitted_on(recorded, method, fitted, change, cause):
    fitted = {"decoding": method.partition(":")[0]} | fitted
    options = shaping_options(Options(**fitted)) if recorded else {}
    model = RiskModel(**FIRST | {"method": method, "options": options})
    assert model.mismatch(Options(**fitted)) is None
    found = model.mismatch(Options(**fitted | change))
    assert cause in found if cause else found is None


def identify(model):
    config = SimpleNamespace(model=str(model), revision=None, hf_token=None, model_weights="")
    return weights_fingerprint(config)


def write(folder, files, config="{}"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(config)
    for name, tensors in files.items():
        (save_file if name.endswith(".safetensors") else torch.save)(tensors, folder / name)
    return folder


@pytest.fixture
def weights():
    generator = torch.Generator().manual_seed(0)
    kinds = ("q_proj", *(f"experts.{expert}" for expert in range(4)))
    names = (f"layers.{layer}.{kind}.weight" for layer in range(24) for kind in kinds)
    return {name: torch.randn(64, 64, generator=generator) for name in names}


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_fingerprint_follows_the_weights(tmp_path, weights, file):
    original = identify(write(tmp_path / "base", {file: weights}))
    assert identify(shutil.move(tmp_path / "base", tmp_path / "moved")) == original
    weights["layers.23.q_proj.weight"] += 1e-3
    assert identify(write(tmp_path / "fine-tuned", {file: weights})) != original


def test_a_fingerprint_ignores_sharding_and_other_forms(tmp_path, weights):
    names = list(weights)
    shards = {
        f"model-0000{n + 1}-of-00002.safetensors": {name: weights[name] for name in names[n::2]}
        for n in range(2)
    }
    whole = {"model.safetensors": weights, "consolidated.safetensors": {"a": torch.ones(1)}}
    assert identify(write(tmp_path / "a", shards)) == identify(write(tmp_path / "b", whole))


def test_a_hub_id_is_its_local_copy(tmp_path, weights, monkeypatch):
    repository, files = tmp_path / "models--some-org--tiny", {"model.safetensors": weights}
    write(repository / "snapshots/0da7", files)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0da7")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert identify("some-org/tiny") == identify(write(tmp_path / "copy", files))


def test_without_weights_the_configuration_is_the_model(tmp_path):
    a, b, c = (identify(write(tmp_path / n, {}, "[1]" if n == "c" else "{}")) for n in "abc")
    assert a == b != c


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\2" + bytes(7) + b"[]"])
def test_damaged_weights_are_named(tmp_path, content):
    (write(tmp_path / "model", {}) / "model.safetensors").write_bytes(content)
    with pytest.raises(UserError, match="Cannot read the weights of .*model"):
        identify(tmp_path / "model")
