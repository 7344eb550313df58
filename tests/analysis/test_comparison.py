import random

import pytest
from scipy.stats import binom

from langgraph_multiverse.analysis.stats.comparison import Prior, SequentialTest, compare
from langgraph_multiverse.records.analysis import Tally


def out_of(total, passes):
    return Tally(passes=passes, fails=total - passes)


@pytest.mark.parametrize("total", [3, 5, 10])
def test_equal_arms_get_a_verdict_at_most_once_in_twenty(total):
    counts = range(total + 1)
    decided = [(a, b) for a in counts for b in counts if compare(out_of(total, a), out_of(total, b)) != "inconclusive"]
    for rate in (0.1, 0.3, 0.5):
        chances = binom.pmf(counts, total, rate)
        assert sum(chances[a] * chances[b] for a, b in decided) <= 0.05


def test_undecided_rollouts_count_against_either_verdict():
    assert compare(out_of(5, 5), out_of(5, 0)) == "better"
    assert compare(out_of(5, 0), out_of(5, 5)) == "worse"
    assert compare(out_of(5, 5), Tally(undecided=5)) == compare(Tally(undecided=5), out_of(5, 5)) == "inconclusive"


def test_five_of_five_against_two_of_five_is_no_evidence():
    assert compare(out_of(5, 5), out_of(5, 2)) == "inconclusive"


def is_won(pairs):
    test = SequentialTest()
    test.learn(pairs, Prior(0.8, 4), Prior(0.3, 4))
    return test.is_won


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.9])
def test_the_sequential_test_is_seldom_won_by_an_equal_arm_however_often_one_looks(rate):
    rng = random.Random(0)
    assert sum(is_won((rng.random() < rate, rng.random() < rate) for _ in range(60)) for _ in range(400)) <= 20


def test_the_sequential_test_is_won_by_a_better_arm_but_not_on_undecided_controls():
    assert is_won([(True, False)] * 5)
    assert not is_won([(True, None)] * 50)


def test_a_bet_that_is_placed_after_a_rollout_was_seen_does_not_ride_on_it():
    test = SequentialTest()
    test.add(True, control=False)
    test.bet = 0.99, 0.01
    test.add(False, control=True)
    assert test.wealth == 1
