"""The statistics, on records whose answer is known."""

import math

import numpy as np
import pytest

from eaacd_vllm.cli.study import experts, figures, groups, layers
from eaacd_vllm.cli.study.intervals import interval

pytestmark = pytest.mark.slow


def test_interval_of_a_mean_matches_the_normal_one():
    sample = np.random.default_rng(1).normal(3, 2, size=400)
    found, margin = interval(sample), 1.96 * sample.std() / 20
    assert found["value"] == pytest.approx(sample.mean())
    assert found["low"] == pytest.approx(sample.mean() - margin, abs=0.02)
    assert found["high"] == pytest.approx(sample.mean() + margin, abs=0.02)


def test_one_item_has_no_interval():
    assert interval(np.array([2.0])) == {"value": 2.0, "low": None, "high": None}


def test_each_question_counts_once_however_long_its_answer():
    def record(curve, steps):
        return {"tokens": ["a"] * steps, "normed": [curve] * steps, "bare": [curve] * steps}

    summary = layers.summarise([record([0.6, 0.6, 0.1], 9), record([0.4, 0.2, 0.1], 1)])
    assert summary["normed"]["jsd"]["value"] == pytest.approx([0.5, 0.4, 0.1])
    drop = summary["normed"]["steepest_drop"]
    assert (drop["into_layer"], drop["value"]) == (3, pytest.approx(0.3))


def test_flipped_answers_are_kept_apart_from_the_control(tmp_path):
    usual = {"right": True, "counts": {1: [2, 2], 2: [4, 0]}}
    flipped = {"normal": usual, "lying": {"right": False, "counts": {1: [1, 1], 2: [0, 2]}}}
    records = [flipped] * 20 + [{"normal": usual, "lying": usual}, {"normal": {"right": False}}]

    summary = experts.summarise(records)
    assert (summary["questions"], summary["right"], summary["flipped"]["questions"]) == (22, 21, 20)
    assert summary["flipped"]["distance"]["value"] == pytest.approx([0, math.sqrt(2)])
    assert summary["flipped"]["upper_minus_lower"]["value"] == pytest.approx(math.sqrt(2))
    assert summary["flipped"]["peak_layer"] == 2
    assert 0 < summary["flipped"]["chance"][1] < 0.4
    assert summary["stayed_right"]["distance"]["value"] == [0, 0]
    (tmp_path / "experts.png").write_bytes(figures.draw("experts", summary, "a $model_$ name"))
    assert (tmp_path / "experts.png").stat().st_size


def test_preference_is_the_right_choice_minus_the_mean_wrong_one():
    probabilities = {"high": [0.1, 0.5, 0.3], "low": [0.4, 0.1, 0.2], "model": [0.2, 0.2, 0.2]}
    record = {
        "gold": 1,
        "logprobs": {source: np.log(p).tolist() for source, p in probabilities.items()},
        "reliability": {"high": 0.9, "low": 0.4},
    }
    summary = groups.summarise([record])
    found = [estimate["value"] for estimate in summary["preference"].values()]
    assert found == pytest.approx([0.3, -0.2, 0])
    assert summary["high_minus_low"]["value"] == pytest.approx(0.5)
