import itertools
import random

import pytest
from scipy.stats import binomtest

from langgraph_multiverse.analysis.stats import statistics
from langgraph_multiverse.analysis.stats.comparison import pair_evidence
from langgraph_multiverse.analysis.stats.statistics import contrast, rate, running_rate, tally
from langgraph_multiverse.records.analysis import Tally


def flips(rng, chance, count):
    return [rng.random() < chance for _ in range(count)]


@pytest.mark.parametrize("passes", [0, 3, 12])
def test_the_interval_of_a_rate_is_scipys_exact_one(passes):
    found = rate(Tally(passes=passes, fails=12 - passes))
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(passes, 12).proportion_ci()))


def test_undecided_rollouts_widen_an_interval_both_ways():
    found = rate(Tally(passes=5, fails=5, undecided=2))
    assert (found.low, found.high) == (rate(Tally(passes=5, fails=7)).low, rate(Tally(passes=7, fails=5)).high)
    assert contrast(Tally(undecided=30), Tally(fails=30)).low < 0


@pytest.mark.parametrize("chance", [0.05, 0.5])
def test_a_running_interval_covers_the_truth_at_every_look(chance):
    rng, missed = random.Random(0), 0
    for _ in range(200):
        results = flips(rng, chance, 60)
        looks = (running_rate(tally(results[:count])) for count in range(2, 61, 4))
        missed += any(not look.low <= chance <= look.high for look in looks)
    assert missed <= 10


@pytest.mark.parametrize(("first", "second"), [(0.9, 0.02), (0.5, 0.1), (0.3, 0.3)])
def test_the_interval_of_a_difference_covers_the_truth(first, second):
    rng = random.Random(0)
    found = [contrast(tally(flips(rng, first, 12)), tally(flips(rng, second, 12))) for _ in range(1000)]
    assert sum(each.low <= first - second <= each.high for each in found) >= 940


def test_evidence_for_a_false_claim_seldom_reaches_20_however_often_one_looks():
    rng, fooled = random.Random(0), [0, 0]
    for _ in range(300):
        one, looks = flips(rng, 0.7, 60), range(2, 61, 3)
        fooled[0] += any(statistics.evidence_above(tally(one[:count]), 0.7) >= 20 for count in looks)
        fooled[1] += any(statistics.evidence_below(tally(one[:count]), 0.7) >= 20 for count in looks)
    assert max(fooled) <= 15


def test_evidence_for_a_true_claim_grows_but_not_from_undecided_rollouts():
    assert statistics.evidence_above(Tally(passes=20), 0.7) > 20 > statistics.evidence_above(Tally(undecided=20), 0.7)
    assert statistics.evidence_below(Tally(fails=8), 0.5) > 20 > statistics.evidence_below(Tally(undecided=8), 0.5)


def test_no_bet_on_a_pair_gains_unless_the_first_arm_is_better():
    grid = [0.01, 0.2, 0.5, 0.8, 0.99]
    for bet, true in itertools.product(itertools.product(grid, grid), itertools.combinations_with_replacement(grid, 2)):
        expected = sum(
            pair_evidence(one, other, *bet) * abs(true[0] - (not one)) * abs(true[1] - (not other))
            for one, other in itertools.product([True, False], repeat=2)
        )
        assert expected <= 1 + 1e-9


def test_entropy_is_in_bits():
    assert [statistics.entropy(p) for p in (0, 0.25, 0.5, 1)] == pytest.approx([0, 0.8113, 1, 0], abs=1e-4)
