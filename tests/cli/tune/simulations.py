"""Simulated traffic whose true error rate is known, and the thresholds that it gets."""

import numpy as np
from scipy.special import expit

from eaacd_vllm.cli.tune.risk import regression
from eaacd_vllm.cli.tune.risk.guarantee import Guarantee, Judged
from eaacd_vllm.observers.risk.model import LOGPROB_FEATURES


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


def errors_of_whole_fits(fits, error_rate, confidence):
    """The true rate of each fit that got a threshold, from 400 questions and 400 fresh ones."""
    generator = np.random.default_rng(0)
    population, chances, *_ = traffic(generator, 100_000)
    errors = []
    for _ in range(fits):
        signal, _, wrong, groups = traffic(generator, 400)
        values = [dict.fromkeys(LOGPROB_FEATURES, 0.0) | {"mean_logprob": -x} for x in signal]
        fit = regression.fit(values, wrong, groups.tolist(), {})
        term = fit.terms["mean_logprob"]
        fresh, _, *labels = traffic(generator, 400)
        risks, all_risks = (
            expit(fit.intercept + term.weight * (-x - term.mean)) for x in (fresh, population)
        )
        guarantee = Guarantee(Judged(fit.risks, wrong, groups), Judged(risks, *labels), confidence)
        if threshold := guarantee.threshold(error_rate):
            errors.append(chances[all_risks < threshold].mean())
    return errors


def errors_with_passages(fits, shape, error_rate, confidence, independent=False):
    """The same for a given risk model, on `traffic` of this shape."""
    generator = np.random.default_rng(0)
    signal, chances, *_ = traffic(generator, 100_000, *shape[1:])
    order = signal.argsort()
    risks, errors = expit(2 * signal[order]), chances[order].cumsum() / (1 + np.arange(len(order)))
    thresholds = []
    for _ in range(fits):
        halves = (judged(generator, *shape, independent=independent) for _ in range(2))
        thresholds.append(Guarantee(*halves, confidence).threshold(error_rate))
    return [errors[risks.searchsorted(threshold) - 1] for threshold in thresholds if threshold]
