"""The shipped head on the real entailment model, which this downloads."""

import pytest

from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, Quote
from eaacd_vllm.observers.grounding.checker.claims import claim_of
from eaacd_vllm.observers.grounding.sentences import split

pytestmark = pytest.mark.slow

FILE = CheckerFile.load(None)
PLANS = "The Basic plan costs $5 a month. The Pro plan costs $9."
RETURNS = (
    "Shoes can be returned within 30 days. Sale items cannot be returned. Refunds take 5 days."
)


@pytest.fixture(scope="module")
def judge():
    checker = Checker(FILE)

    def last_verdict(sources, answer, question="Can you tell me more?"):
        *_, previous, last = None, *split(answer)
        return checker.judge([(sources, claim_of(answer, last, previous, question))])[0]

    return last_verdict


def test_an_invention_is_flagged_whoever_said_it_first(judge):
    invention = "Pensioners get 50% off every plan."
    alone = judge([PLANS], invention)
    assert alone.unsupported >= FILE.threshold and not alone.contradicted
    assert judge([PLANS], invention, f"I heard this. {invention} Right?") == alone
    assert judge([PLANS], f"{invention} {invention}") == alone
    assert (
        judge([PLANS], "Yes, that's correct.", f"{invention} Right?").unsupported >= FILE.threshold
    )


@pytest.mark.parametrize(
    ("answer", "conflict"),
    [
        ("Yes, sale items can be returned.", "Sale items cannot be returned."),
        ("Refunds take 30 days.", "Refunds take 5 days."),
    ],
)
def test_a_contradiction_names_the_conflict_and_cites_nothing(judge, answer, conflict):
    verdict = judge([RETURNS], answer)
    assert verdict.unsupported >= FILE.threshold and verdict.contradicted and not verdict.citations
    assert conflict in [RETURNS[start:end] for _, start, end in verdict.conflicts]


def test_a_supported_claim_passes_and_cites(judge):
    verdict = judge([PLANS, RETURNS], "You have 30 days to return your shoes.")
    assert verdict.unsupported < FILE.threshold and verdict.citations == [Quote(1, 0, 37)]


def test_without_sources_a_greeting_passes_and_a_claim_is_flagged(judge):
    greeting = judge([], "Good morning, and thanks for your message!")
    assert greeting.unsupported < FILE.threshold <= judge([], "Refunds take 5 days.").unsupported
