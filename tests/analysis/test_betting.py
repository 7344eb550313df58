import random

import pytest

from langgraph_multiverse.analysis.stats.betting import Bets
from langgraph_multiverse.analysis.stats.samples import Sample


def wins(rates, rng):
    """Names whichever decision looks best so far, and bets on what it has seen of it."""
    n, seen = len(rates) - 1, [[True, False] for _ in rates]
    bets = Bets(n)
    for _ in range(150):
        shares = [sum(results) / len(results) for results in seen]
        bets.name(suspect := max(range(n), key=lambda decision: shares[decision] - shares[decision + 1]))
        bets.named[suspect].bet = shares[suspect], shares[suspect + 1]
        fork = rng.choice([suspect, suspect + 1, rng.randrange(n + 1)])
        seen[fork].append(passed := rng.random() < rates[fork])
        bets.observe(Sample(fork, fork, passed), is_reworded=False)
        if bets.wealth(suspect) >= 20:
            return suspect
    return None


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5])
def test_chasing_luck_among_innocent_decisions_seldom_wins(rate):
    rng = random.Random(0)
    assert sum(wins([rate] * 5, rng) is not None for _ in range(300)) <= 15


def test_a_guilty_decision_wins():
    rng = random.Random(0)
    assert [wins([0.7, 0.7, 0.7, 0.05, 0.05], rng) for _ in range(50)].count(2) >= 47


def test_a_new_stake_does_not_ride_on_a_rollout_that_was_already_seen():
    bets = Bets(2)
    bets.name(0)
    bets.observe(Sample(0, 0, True), is_reworded=False)
    bets.name(None)
    bets.name(0)
    staked = bets.named[0].wealth
    bets.observe(Sample(1, 1, False), is_reworded=False)
    assert bets.named[0].wealth == staked
