"""The audit's picks, intervals and thresholds."""

import numpy as np
import pytest

from eaacd_vllm.cli.audit import survey
from eaacd_vllm.cli.audit.judging import Judged
from eaacd_vllm.cli.audit.logs import Logged
from eaacd_vllm.cli.audit.results import Surveyed
from eaacd_vllm.cli.common import stats


@pytest.mark.parametrize("rate", [0.05, 0.2])
@pytest.mark.parametrize("skill", [0, 1.5], ids=["noise", "useful"])
def test_the_interval_holds_however_poor_the_scores(rate, skill):
    random = np.random.default_rng(0)
    made_up = (random.random(700) < rate).astype(float)
    scores = skill * made_up + random.normal(size=700)
    found = [survey.rate(survey.pick(scores, random.random(700), 50), made_up) for _ in range(1000)]
    assert np.mean([each.low <= made_up.mean() <= each.high for each in found]) >= 0.93
    assert np.mean([each.value for each in found]) == pytest.approx(made_up.mean(), abs=0.006)
    uniform = [stats.wilson(random.choice(made_up, 50, False).mean(), 50) for _ in range(1000)]
    ours, theirs = (np.mean([each.high - each.low for each in x]) for x in (found, uniform))
    assert ours < (0.95 if skill else 1.1) * theirs


@pytest.mark.parametrize("replies", [1, 12, 50, 70, 80, 5000])
def test_weights_add_up_to_the_log_even_if_all_scores_tie(replies):
    bands = survey.pick(np.zeros(replies), np.random.default_rng(1).random(replies), 50)
    weights = survey.weights(bands, replies)
    assert (np.count_nonzero(weights), weights.sum()) == (min(50, replies), pytest.approx(replies))


def test_an_unmarked_pick_could_be_either():
    bands, marks = (
        survey.pick(np.arange(500), np.random.default_rng(2).random(500), 50),
        np.zeros(500),
    )
    complete, skipped = survey.rate(bands, marks), bands[-1].picks[:3]
    marks[skipped] = 1
    worst = survey.rate(bands, marks)
    marks[skipped] = np.nan
    assert survey.rate(bands, marks) == stats.Estimate(0, complete.low, worst.high)
    assert complete.high > 0.05
    marks[bands[-1].picks] = np.nan
    assert survey.rate(bands, marks) is None


@pytest.mark.parametrize("made_up", [0, 1, 3, 10])
def test_a_share_that_is_at_its_limit_is_not_rounded_past_it(made_up):
    """`--max-made-up` and `--max-false-alarms` compare these values with a limit such as 10%."""
    random = np.random.default_rng(3)
    for replies in range(100, 400):
        bands, marks = survey.pick(*random.random((2, replies)), 50), np.full(replies, np.nan)
        for band in bands:
            marks[band.picks] = np.arange(10) < made_up
        assert survey.rate(bands, marks).value == made_up / 10
        assert survey.share_among(bands, marks == 1, ~np.isnan(marks)).value == made_up / 10


def test_a_pick_counts_for_its_part_of_its_band():
    bands = [survey.Band(10, np.array([0, 1])), survey.Band(90, np.array([2, 3, 4]))]
    hits, among = np.array([[1, 1, 1, 0, 0], [1, 0, 1, 1, 0]], bool)
    assert survey.share_among(bands, hits, among) == stats.wilson(35 / 65, 65**2 / 1825)
    assert survey.share_among(bands, hits, np.zeros(5, bool)) is None


@pytest.mark.parametrize("high", [0.9878, 0.9999])
def test_a_threshold_is_not_rounded_past_the_scores_that_it_should_flag(high):
    """A quarter of the replies are made up and share one high score. The others share a low one."""
    judged = [
        Judged(Logged(str(n), "", str(n)), [{"unsupported": high if n < 50 else 0.03}])
        for n in range(200)
    ]
    marks = {str(n): "made up" if n < 50 else "right" for n in range(200)}
    surveyed = Surveyed(judged, marks, count=50, seed=0)
    chosen = surveyed.at(surveyed.lowest_within(0.1))
    assert (chosen.caught.value, chosen.false_alarms.value) == (1, 0)
