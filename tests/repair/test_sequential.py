import random

import pytest

from langgraph_multiverse.repair.sequential import Confirmation


def confirm(rate, control, rng, share=0.8):
    test = Confirmation(0.75, share)
    while (result := test.result()) is None:
        counts = test.wanted(8)
        assert sum(counts)
        test.observe(*([rng.random() < p for _ in range(n)] for p, n in zip((rate, control), counts, strict=True)))
    return result, test


def share_fixed(rate, control, trials):
    rng = random.Random(0)
    return sum(confirm(rate, control, rng)[0] == "fixed" for _ in range(trials)) / trials


@pytest.mark.parametrize("rate", [0.5, 0.75])
def test_a_rate_that_is_not_above_the_stated_one_is_confirmed_at_most_once_in_a_hundred(rate):
    assert share_fixed(rate, 0.0, 300) <= 0.01


def test_a_fix_that_only_equals_the_control_is_seldom_confirmed():
    assert share_fixed(0.92, 0.92, 100) <= 0.05


@pytest.mark.parametrize(("rate", "control"), [(0.95, 0.0), (0.95, 0.6), (1.0, 0.8)])
def test_a_good_fix_is_nearly_always_confirmed(rate, control):
    assert share_fixed(rate, control, 60) >= 0.93


def test_a_sure_fix_takes_few_rollouts_and_a_later_candidate_takes_more():
    first, later = (confirm(1.0, 0.0, random.Random(0), share)[1] for share in (0.8, 0.01))
    assert len(first.patched) + len(first.control) <= 26
    assert len(later.patched) > len(first.patched) + 10


def test_undecided_controls_count_against_the_fix():
    test = Confirmation(0.75, 0.8)
    test.observe([True] * 60, [None] * 60)
    assert test.result() == "undecided"


def result_for_less(rate, control, rng, earlier_controls=0):
    test = Confirmation(0.75, 0.8, settles_for_less=True)
    test.observe([], [rng.random() < control for _ in range(earlier_controls)])
    while (result := test.result()) is None:
        counts = test.wanted(8)
        assert sum(counts)
        test.observe(*([rng.random() < p for _ in range(n)] for p, n in zip((rate, control), counts, strict=True)))
    return result


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_a_candidate_that_only_equals_the_control_is_called_improved_at_most_once_in_a_hundred(rate):
    rng = random.Random(0)
    assert [result_for_less(rate, rate, rng, 10) for _ in range(1500)].count("improved") <= 15


def test_a_rise_from_none_to_seven_in_twelve_is_nearly_always_called_improved():
    rng = random.Random(0)
    assert [result_for_less(7 / 12, 0, rng) for _ in range(60)].count("improved") >= 57
