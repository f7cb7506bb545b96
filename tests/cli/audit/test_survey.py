"""The audit's picks, intervals, gate and thresholds."""

import numpy as np
import pytest

from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.audit.judging import Judged, Request
from eaacd_vllm.cli.audit.ledger import Ledger, Mark
from eaacd_vllm.cli.audit.logs import Logged
from eaacd_vllm.cli.audit.results import Surveyed
from eaacd_vllm.cli.audit.survey import Sample
from eaacd_vllm.cli.common import stats


def sample_of(scores, random, count=50):
    return Sample(survey.pick(survey.cut(np.asarray(scores, float), random, count), count))


SCORES = {
    "noise": lambda made_up, noise: noise,
    "useful": lambda made_up, noise: noise + 1.5 * made_up,
    "most have no source": lambda made_up, noise: np.where(made_up * (noise > -0.8), 9, noise),
    "and those are missed": lambda made_up, noise: np.where(made_up * (noise > -0.8), -9, noise),
}


@pytest.mark.parametrize("rate", [0.05, 0.2])
@pytest.mark.parametrize("kind", SCORES)
def test_the_interval_holds_however_poor_the_scores(rate, kind):
    random = np.random.default_rng(0)
    made_up = (np.arange(700) < 700 * rate).astype(float)
    scores = SCORES[kind](made_up, random.normal(size=700))
    found = [sample_of(scores, random).rate(made_up) for _ in range(500)]
    assert np.mean([each.low <= rate <= each.high for each in found]) >= 0.93
    assert np.mean([each.value for each in found]) == pytest.approx(rate, abs=0.008)
    if kind == "useful":
        uniform = (Sample([survey.Band(700, random.choice(700, 50, False))]) for _ in found)
        widths = [np.ptp(each.interval(made_up)) for each in uniform]
        assert np.mean([each.high - each.low for each in found]) < np.mean(widths)


def test_a_gate_seldom_passes_a_log_over_its_limit_though_the_user_marks_until_it_decides():
    random, made_up, passes = np.random.default_rng(0), (np.arange(400) < 41).astype(float), 0
    for _ in range(300):
        cuts = survey.cut(random.normal(size=400), random, 50)
        sample = Sample(survey.pick(cuts, 50))
        while (passed := sample.is_within(made_up, 0.1)) is None:
            more = survey.pick(cuts, sample.picks_to_decide(made_up, 0.1))
            sample = Sample(more, sample.top_ups + 1)
        passes += passed
    assert passes <= 15


@pytest.mark.parametrize("replies", [1, 12, 50, 70, 80, 5000])
def test_weights_add_up_to_the_log_even_if_all_scores_tie(replies):
    weights = sample_of(np.zeros(replies), np.random.default_rng(1)).weights()
    assert (np.count_nonzero(weights), weights.sum()) == (min(50, replies), pytest.approx(replies))


def test_the_picks_that_a_small_band_cannot_give_go_to_the_others():
    assert survey.allot([10, 100, 100], [10, 1, 1], 60).tolist() == [10, 25, 25]


def test_an_unmarked_pick_could_be_either():
    sample, marks = sample_of(np.arange(500), np.random.default_rng(2)), np.zeros(500)
    complete, skipped = sample.rate(marks), sample.bands[-1].picks[:3]
    marks[skipped] = 1
    worst = sample.rate(marks)
    marks[skipped] = np.nan
    assert sample.rate(marks) == stats.Estimate(0, complete.low, worst.high)
    assert complete.high > 0.05
    marks[sample.bands[-1].picks] = np.nan
    assert sample.rate(marks) is None


@pytest.mark.parametrize("made_up", [0, 1, 3, 10])
def test_a_share_that_is_at_its_limit_is_not_rounded_past_it(made_up):
    """`--max-false-alarms` compares such a value with a limit such as 10%."""
    random = np.random.default_rng(3)
    for replies in range(100, 400, 7):
        sample, marks = sample_of(random.random(replies), random), np.full(replies, np.nan)
        for band in sample.bands:
            marks[band.picks] = np.arange(10) < made_up
        assert sample.rate(marks).value == made_up / 10
        assert sample.share_among(marks == 1, ~np.isnan(marks)).value == made_up / 10


def test_a_pick_counts_for_its_part_of_its_band():
    sample = Sample([survey.Band(10, np.array([0, 1])), survey.Band(90, np.array([2, 3, 4]))])
    hits, among = np.array([[1, 1, 1, 0, 0], [1, 0, 1, 1, 0]], bool)
    assert sample.share_among(hits, among) == stats.wilson(35 / 65, 65**2 / 1825)
    assert sample.share_among(hits, np.zeros(5, bool)) is None


@pytest.mark.parametrize(
    ("sound", "made_up", "default", "better"),
    [
        ([0.01, 0.04] * 10, [0.98, 1.0] * 10, 0.5, None),
        ([0.01, 0.04] * 10, [0.98] * 20, 0.99, 0.51),
        ([0.01, 0.04] * 10, [0.98] * 20, 0.02, 0.51),
        ([0.01, 0.04] * 10, [0.98] * 18 + [0.3] * 2, 0.5, None),
        ([0.01, 0.04] * 10, [0.98] * 12 + [0.3] * 8, 0.5, 0.17),
        ([0.04] * 3, [0.3] * 17, 0.5, None),
        ([0.99991] * 20, [0.99999] * 20, 0.5, 0.99995),
    ],
)
def test_the_default_stays_until_the_marks_beat_it_and_then_the_middle_of_the_gap_is_taken(
    tmp_path, sound, made_up, default, better
):
    ledger, judged = Ledger(tmp_path), []
    for n, score in enumerate(sound + made_up):
        judged.append(Judged(Request(Logged("", "", str(n), ""), {}), [{"unsupported": score}]))
    marks = ["supported"] * len(sound) + ["made up"] * len(made_up)
    ledger.add(*(Mark(key=str(n), mark=mark, by="page") for n, mark in enumerate(marks)))
    assert Surveyed(judged, ledger, 50, seed=0).better_than(default, 0.1) == better
