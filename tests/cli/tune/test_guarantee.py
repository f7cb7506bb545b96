"""The guarantee, against simulated traffic whose true error rate is known."""

import re

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom, binomtest

from eaacd_vllm.cli.tune.risk import calibration, regression
from eaacd_vllm.cli.tune.risk.guarantee import Guarantee, Judged, upper_bound
from eaacd_vllm.observers.risk.model import LOGPROB_FEATURES

pytestmark = pytest.mark.slow

FITS = 1000


def traffic(generator, passages, most_questions=1, hardness=0.0):
    """A signal, each answer's true chance of being wrong, whether it is, and its passage. A
    passage shifts its signals together, and has a `hardness` that no signal shows."""
    sizes = generator.integers(1, most_questions + 1, passages)
    groups = np.repeat(np.arange(passages), sizes)
    seen, unseen = generator.normal(size=(2, passages))[:, groups]
    signal = 0.6 * seen + 0.8 * generator.normal(size=len(groups))
    chance = expit(2 * signal + hardness * unseen)
    return signal, chance, generator.random(len(groups)) < chance, groups


def judged(generator, *shape, independent=False):
    signal, _, wrong, groups = traffic(generator, *shape)
    return Judged(expit(2 * signal), wrong, np.arange(len(wrong)) if independent else groups)


def assert_holds(errors, error_rate, confidence):
    """`errors` has the true rate of each fit that got a threshold."""
    assert len(errors) > FITS / 2  # declining everything would pass as well
    broken = sum(error > error_rate for error in errors)
    print(f"{len(errors)} of {FITS} got a threshold; {broken} broke the rate")  # for docs/risk.md
    assert broken <= binom.ppf(0.99, FITS, 1 - confidence)


def test_whole_fits_break_the_rate_no_more_often_than_stated():
    generator = np.random.default_rng(0)
    population, chances, *_ = traffic(generator, 100_000)
    errors = []
    for _ in range(FITS):
        signal, _, wrong, groups = traffic(generator, 400)
        values = [dict.fromkeys(LOGPROB_FEATURES, 0.0) | {"mean_logprob": -x} for x in signal]
        fit = regression.fit(values, wrong, groups.tolist(), {})
        term = fit.terms["mean_logprob"]
        fresh, _, *labels = traffic(generator, 400)
        risks, all_risks = (
            expit(fit.intercept + term.weight * (-x - term.mean)) for x in (fresh, population)
        )
        guarantee = Guarantee(Judged(fit.risks, wrong, groups), Judged(risks, *labels), 0.9)
        if threshold := guarantee.threshold(0.2):
            errors.append(chances[all_risks < threshold].mean())
    assert_holds(errors, 0.2, 0.9)


def true_errors(shape, error_rate, confidence, independent=False):
    generator = np.random.default_rng(0)
    signal, chances, *_ = traffic(generator, 100_000, *shape[1:])
    order = signal.argsort()
    risks, errors = expit(2 * signal[order]), chances[order].cumsum() / (1 + np.arange(len(order)))
    thresholds = []
    for _ in range(FITS):
        halves = (judged(generator, *shape, independent=independent) for _ in range(2))
        thresholds.append(Guarantee(*halves, confidence).threshold(error_rate))
    return [errors[risks.searchsorted(threshold) - 1] for threshold in thresholds if threshold]


@pytest.mark.parametrize(
    ("shape", "error_rate", "confidence"), [((150, 19, 2), 0.2, 0.9), ((60, 19, 3), 0.35, 0.95)]
)
def test_it_holds_where_questions_share_passages(shape, error_rate, confidence):
    assert_holds(true_errors(shape, error_rate, confidence), error_rate, confidence)


def test_it_would_not_if_they_counted_as_independent():
    errors = true_errors((60, 19, 3), 0.35, 0.95, independent=True)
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
