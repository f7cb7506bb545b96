import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from eaacd_vllm.cli.common import stats
from eaacd_vllm.cli.eval.data.cues import Cue
from eaacd_vllm.cli.eval.data.dataset import NORMALISED, PUBLISHED, Dataset
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.report.summary import summarise
from eaacd_vllm.cli.eval.report.verdict import verdict
from eaacd_vllm.cli.eval.run.asker import Reply
from eaacd_vllm.cli.eval.run.grading import Outcome


def test_paired_counts_and_exact_test():
    found = stats.compare([False] * 8 + [True] * 12, [True] * 8 + [False] + [True] * 11)
    assert (found.wrong_to_right, found.right_to_wrong) == (8, 1)
    assert found.difference.value == pytest.approx(0.35)
    assert found.p_value == pytest.approx(2 * (1 + 9) / 2**9)


@pytest.mark.parametrize(("n", "up", "down"), [(30, 0.02, 0.02), (100, 0.15, 0.05)])
def test_paired_interval_covers_the_truth(n, up, down):
    changes = np.random.default_rng(0).choice([1, -1, 0], (500, n), p=[up, down, 1 - up - down])
    found = [stats.compare(list(row < 0), list(row > 0)).difference for row in changes]
    assert np.mean([e.low <= up - down <= e.high for e in found]) >= 0.93


def test_copies_of_an_item_count_as_one():
    generator = np.random.default_rng(0)
    first, second, risks = generator.random((3, 60))
    once = list(first < 0.4), list(second < 0.6), risks
    copies, groups = [np.repeat(values, 8) for values in once], np.repeat(range(60), 8)

    def width(found):
        return found.high - found.low

    alone, together = stats.compare(*once[:2]), stats.compare(*copies[:2], groups)
    assert together.p_value == pytest.approx(alone.p_value)
    assert width(together.difference) == pytest.approx(width(alone.difference))
    assert width(stats.proportion(copies[0], groups)) == pytest.approx(
        width(stats.proportion(once[0]))
    )
    assert width(stats.auroc(*copies[::2], groups=groups)) == pytest.approx(
        width(stats.auroc(*once[::2])), rel=0.03
    )


def test_intervals_cover_the_truth_where_a_passages_questions_are_alike():
    generator = np.random.default_rng(0)
    groups = np.repeat(range(20), generator.integers(1, 12, 20))
    covered, naive, alarms = [], [], []
    for _ in range(300):
        first, second = (generator.random(len(groups)) < generator.random(20)[groups] for _ in "ab")
        for hits, found in ((covered, groups), (naive, None)):
            interval = stats.proportion(first, found)
            hits.append(interval.low <= 0.5 <= interval.high)
        alarms.append(stats.compare(first, second, groups).p_value < stats.ALPHA)
    assert np.mean(naive) < 0.85 and np.mean(covered) >= 0.93 and np.mean(alarms) <= 0.07


def test_wilsons_interval_is_scipys():
    for hits in (0, 3, 10):
        found = stats.proportion([True] * hits + [False] * (10 - hits))
        expected = binomtest(hits, 10).proportion_ci(method="wilson")
        assert (found.low, found.high) == pytest.approx(tuple(expected))


def test_an_interval_allows_for_unknown_results_going_either_way():
    known = [True] * 6 + [False] * 2
    found = stats.proportion([*known, None, None])
    assert found.value == 0.75
    assert found.low == stats.proportion([*known, False, False]).low
    assert found.high == stats.proportion([*known, True, True]).high


def test_a_comparison_leaves_out_pairs_with_an_unknown_result():
    found = stats.compare([None, False, True, False], [True, True, None, False], [0, 1, 2, 3])
    assert found == stats.compare([False, False], [True, False])
    nothing = stats.compare([None], [True], [0])
    assert (nothing.difference.low, nothing.difference.high, nothing.p_value) == (-1, 1, 1)


def test_holm():
    assert stats.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_auroc_matches_scikit_learn_and_a_bootstrap():
    generator = np.random.default_rng(0)
    wrong = generator.random(400) < 0.8
    risks = np.round(generator.normal(wrong, 1), 1)  # with ties
    found = stats.auroc(wrong, risks)
    assert found.value == pytest.approx(roc_auc_score(wrong, risks))
    draws = [roc_auc_score(wrong[i], risks[i]) for i in generator.integers(400, size=(300, 400))]
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * np.std(draws), rel=0.15)
    assert stats.auroc(wrong, risks, minus=risks * 2).value == 0
    assert stats.auroc([True] * 5, range(5)) is None


def test_equal_risks_are_answered_together():
    _, coverage, error = stats.error_by_coverage([False, True, False, True], [0.1, 0.1, 0.0, 0.9])
    assert list(coverage) == [0.25, 0.75, 1]
    assert list(error) == pytest.approx([0, 1 / 3, 0.5])


def verdict_of(**variants):
    """Each method gets the first so many of 100 items right."""
    names = dict(zip(variants, (PUBLISHED, NORMALISED), strict=False))
    cues = [Cue("a cue", 1, 1, 0, 1)] if len(variants) > 1 else []
    items = dict.fromkeys(names.values(), [Item(f"q{i}") for i in range(100)])
    data = Dataset(TASKS["custom"], items, cues, [], list(range(100)))
    outcomes = {
        names[name]: {
            method: [Outcome({"acc": i < right}, "right", Reply("", 0, 0)) for i in range(100)]
            for method, right in scores.items()
        }
        for name, scores in variants.items()
    }
    return verdict(summarise(data, outcomes))


def test_verdict_names_gains_and_losses():
    said = verdict_of(only={"plain": 50, "temper": 50, "eaacd": 70, "dola": 30})
    assert said.startswith("eaacd beats plain on custom (acc +20.0 [")
    assert "dola is worse than plain" in said
    assert "temper control" not in said


def test_verdict_says_when_flattening_alone_does_as_well():
    said = verdict_of(only={"plain": 50, "temper": 69, "eaacd": 70})
    assert "but not the temper control" in said


def test_verdict_allows_for_the_number_of_comparisons():
    assert "eaacd beats plain" in verdict_of(only={"plain": 50, "eaacd": 56})
    many = {"plain": 50, "eaacd": 56, "dola": 50, "end": 50}
    assert "no measurable difference between plain and eaacd, dola or end" in verdict_of(only=many)


def test_verdict_ignores_a_gain_that_needs_the_cue():
    said = verdict_of(leaky={"plain": 40, "eaacd": 70}, clean={"plain": 80, "eaacd": 80})
    assert "no measurable difference" in said


def test_a_perfect_ranking_of_twelve_items_leaves_room_for_doubt():
    wrong, risks = [False] * 7 + [True] * 5, range(12)
    found = stats.auroc(wrong, risks)
    assert (found.value, found.high) == (1, 1)
    assert found.low**5 == pytest.approx(0.025)  # the chance that five separate pairs all agree
    gain = stats.auroc(wrong, risks, minus=risks)
    assert gain.low < 0 == gain.value < gain.high
