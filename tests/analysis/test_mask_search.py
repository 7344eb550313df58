"""The search for harmful inputs, on plain numbers."""

import random

import pytest

from langgraph_multiverse.analysis.stats.mask_search import MaskSearch

NEEDED = [0.12] * 8 + [0.45] * 2


def searched(rate, seed, rollouts):
    rng, search = random.Random(seed), MaskSearch(NEEDED, seed)
    for number in range(rollouts):
        group = search.next_group() if number >= 8 else ()
        search.observe(group, rng.random() < rate(set(group)))
    return search


@pytest.mark.parametrize("seed", range(3))
def test_two_causes_are_told_from_luck_and_from_an_input_that_is_needed(seed):
    search = searched(lambda group: 0 if 1 in group else 0.98 if {3, 6} <= group else 0.15, seed, 90)
    lead = search.lead()
    assert lead.group == (3, 6) and lead.rate > 0.8 and search.chance_of_a_gain > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_passes_half_the_time_whatever_is_masked_shows_no_gain(seed):
    assert searched(lambda group: 0.5, seed, 90).chance_of_a_gain < 0.5


def test_a_refuted_group_is_not_the_lead():
    search = searched(lambda group: float(4 in group), 0, 30)
    assert search.lead().group == (4,) != search.lead({(4,)}).group
