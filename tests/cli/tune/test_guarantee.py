"""The guarantee, against simulated traffic whose true error rate is known."""

import re

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from eaacd_vllm.cli.tune.risk import calibration
from eaacd_vllm.cli.tune.risk.guarantee import Guarantee, Judged, upper_bound
from tests.cli.tune.simulations import errors_of_whole_fits, errors_with_passages, judged

pytestmark = pytest.mark.slow

FITS = 200  # benchmarks/detection/risk_guarantee.py runs more


def assert_holds(errors, error_rate, confidence):
    """`errors` has the true rate of each fit that got a threshold."""
    assert len(errors) > FITS / 2  # declining everything would pass as well
    broken = sum(error > error_rate for error in errors)
    assert broken <= binom.ppf(0.99, FITS, 1 - confidence)


def test_whole_fits_break_the_rate_no_more_often_than_stated():
    assert_holds(errors_of_whole_fits(FITS, 0.2, 0.9), 0.2, 0.9)


@pytest.mark.parametrize(
    ("shape", "error_rate", "confidence"), [((150, 19, 2), 0.2, 0.9), ((60, 19, 3), 0.35, 0.95)]
)
def test_it_holds_where_questions_share_passages(shape, error_rate, confidence):
    assert_holds(errors_with_passages(FITS, shape, error_rate, confidence), error_rate, confidence)


def test_it_would_not_if_they_counted_as_independent():
    errors = errors_with_passages(FITS, (60, 19, 3), 0.35, 0.95, independent=True)
    assert sum(error > 0.35 for error in errors) > 2 * 0.05 * FITS


@pytest.mark.parametrize(("wrong", "answers"), [(0, 11), (7, 60), (5, 5)])
def test_the_bound_is_the_binomial_tests(wrong, answers):
    exact = binomtest(wrong, answers, alternative="less").proportion_ci(0.9).high
    assert upper_bound(wrong, answers, 0.9) == pytest.approx(exact)


def test_the_advice_works_when_followed():
    generator = np.random.default_rng(1)
    small = Guarantee(judged(generator, 100), judged(generator, 100), 0.9)
    assert not small.threshold(0.08)
    advice = calibration.shortfall(small, 0.08, 0.9, 200)

    rate = float(re.search(r"--error-rate ([\d.]*\d)", advice)[1])
    assert small.threshold(rate) and not small.threshold(rate - 0.001)

    half = 100 + int(re.search(r"roughly ([\d,]+) more", advice)[1].replace(",", "")) // 2
    larger = (Guarantee(judged(generator, half), judged(generator, half), 0.9) for _ in range(100))
    assert 25 < sum(bool(guarantee.threshold(0.08)) for guarantee in larger) < 90


@pytest.mark.parametrize(
    ("questions", "advice"), [(200, "at least 800 more questions"), (2000, "unlikely to help")]
)
def test_a_rate_out_of_reach(questions, advice):
    generator = np.random.default_rng(0)
    halves = (judged(generator, questions // 2) for _ in range(2))
    assert advice in calibration.shortfall(Guarantee(*halves, 0.9), 0.001, 0.9, questions)


def test_no_fresh_answer_certifies_nothing():
    none = Judged(np.array([]), np.array([], dtype=bool), np.array([], dtype=int))
    guarantee = Guarantee(judged(np.random.default_rng(0), 100), none, 0.9)
    assert not guarantee.threshold(0.99)
    assert "--error-rate" not in calibration.shortfall(guarantee, 0.99, 0.9, 200)
