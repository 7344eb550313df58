"""When to stop drawing rollouts of a candidate. These see only numbers, and run nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph_multiverse.analysis.stats.comparison import Prior, SequentialTest
from langgraph_multiverse.analysis.stats.statistics import ALPHA, Passed, contrast, evidence_above, tally
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.records.repair import Result

RATE_ALPHA = 0.01
"""The chance of calling anything fixed, over all candidates for one run, that does not exceed the stated rate.

It is also the chance of calling anything improved that is no better than the control.
"""
HOPELESS = 0.05
MAX_ROLLOUTS = 200
MAX_SCREENED = 30
PAIRS_FOR_A_TIE, TIE = 40, 0.05
GUARD_PAIRS = 60
GUARD_MARGIN = 0.25
"""A guard that fails now and then by itself holds if the fix is shown to cost it less than this."""
IMPROVEMENT_PAIRS = 60
"""Enough to show a rise from none to 3 in 10, or from 3 to 7."""
LEAST_IMPROVEMENT = 0.25
"""A test ends once the gain is likely to be less, which those pairs could not show."""
CLOSE, ROLLOUTS_IF_CLOSE = 0.4, 32
"""A rate that is under this share of the way from `min_rate` to 1 would take over 100 rollouts to tell from it."""
_RATE_BETS = {0.97: 0.35, 0.88: 0.33, 0.72: 0.18, 0.5: 0.1, 0.3: 0.04}
"""How far from `min_rate` to 1 a screened fix may pass, and the stake on each. Any that add up to 1 are valid."""
_CONTROL = Prior(0.2, 2)
_LEAD_OF_A_FIX, _LEAD_OF_AN_IMPROVEMENT = 0.85, 0.5
"""Bets, which affect only how soon a test is won. A candidate comes here once it has passed a screen."""
_GUARD_ALONE, _GUARD_WITH_FIX = Prior(0.8, 16), Prior(0.35, 16)
"""For a guard on which the fix has failed a screen. Chosen by simulation, to settle the question in few rollouts."""


class Screen(NamedTuple):
    """Wald's test between a poor pass rate and a good one. It only chooses what to confirm, and claims nothing."""

    poor: float
    good: float
    bar: float
    """The log-likelihood ratio, either way, that decides."""

    def verdict(self, counts: Tally) -> bool | None:
        lean = self._lean(counts)
        is_over = abs(lean) >= self.bar or counts.total >= MAX_SCREENED * max(1, self.bar / 3)
        return lean > 0 if is_over else None

    def wanted(self, counts: Tally) -> int:
        """One rollout until things look well, then as many as could decide."""
        lean = self._lean(counts)
        return math.ceil((self.bar - lean) / math.log(self.good / self.poor)) if lean > 0 else 1

    def _lean(self, counts: Tally) -> float:
        misses = (counts.total - counts.passes) * math.log((1 - self.good) / (1 - self.poor))
        return counts.passes * math.log(self.good / self.poor) + misses


@dataclass
class Confirmation:
    """Tests by betting, valid at every look: the fix exceeds `min_rate`, and it beats the control.

    The fix's rollouts must be new. The control's may have been drawn before the fix was chosen, if none is left out:
    the bets go by the earlier controls alone, so wealth only rises with the fix's passes. Whichever fix was chosen,
    one that is no better then wins no more often than one that equals the control.
    """

    min_rate: float
    share: float
    """This candidate's part of the error rates."""
    settles_for_less: bool = False
    """Whether a fix that does not reach `min_rate` is still tested against the control, to be called improved."""
    patched: list[Passed] = field(default_factory=list)
    control: list[Passed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._beats = _Lead(SequentialTest(self.share), _LEAD_OF_A_FIX)
        self._improves = _Lead(SequentialTest(self.share * RATE_ALPHA / ALPHA), _LEAD_OF_AN_IMPROVEMENT)
        self.observe([], [])

    @property
    def p_value(self) -> float:
        return (self._beats if self._exceeds(tally(self.patched)) else self._improves).test.p_value

    @property
    def is_lost(self) -> bool:
        """Whether it has ended without even an improvement. To try again takes a new test, with a share of its own."""
        return self.settles_for_less and self.result() == "weak"

    def observe(self, patched: Sequence[Passed], control: Sequence[Passed]) -> None:
        self.patched += patched
        self.control += control
        for lead in (self._beats, self._improves):
            lead.follow(self.patched, self.control)

    def wanted(self, width: int) -> tuple[int, int]:
        """How many more patched and control rollouts to draw: no more than the best of luck would need."""
        counts = tally(self.patched)
        if self._exceeds(counts):
            test = self._beats.test
        elif self._may_exceed(counts):
            # The control waits until the rate is settled, so that a weak candidate costs none.
            return next((n for n in range(width) if self._exceeds(counts + Tally(passes=n))), width), 0
        else:
            test = self._improves.test
        if test.is_won:  # Only the gain's interval is still too wide.
            return (1, 0) if len(self.patched) <= len(self.control) else (0, 1)
        goal = test.pairs + min(test.pairs_to_win(), width)
        return max(0, goal - len(self.patched)), max(0, goal - len(self.control))

    def result(self) -> Result | None:
        counts, control = tally(self.patched), tally(self.control)
        if not self._exceeds(counts):
            if self._may_exceed(counts):
                return None
            test = self._improves.test
            if self.settles_for_less and test.is_won and contrast(counts, control).low > 0:
                return "improved"
            is_open = test.wealth > HOPELESS * self.share * RATE_ALPHA / ALPHA
            is_open = is_open and (not control.total or contrast(counts, control, 2 * ALPHA).high > LEAST_IMPROVEMENT)
            if self.settles_for_less and is_open and min(counts.total, control.total) < IMPROVEMENT_PAIRS:
                return None
            hopeful = Tally(passes=counts.passes + counts.undecided, fails=counts.fails)
            if counts.undecided and evidence_above(hopeful, self.min_rate) > HOPELESS:
                return "undecided"
            return "weak" if counts.total < MAX_ROLLOUTS else "unsettled"
        test = self._beats.test
        if test.is_won:
            return "fixed"
        lead = counts.passes / counts.total - 1 + control.fails / max(control.total, 1)
        tied = lead < TIE and (test.wealth < HOPELESS * self.share or test.pairs >= PAIRS_FOR_A_TIE)
        if not tied and test.pairs < MAX_ROLLOUTS:
            return None
        return "undecided" if control.undecided else "no_better" if tied else "unsettled"

    def _exceeds(self, counts: Tally) -> bool:
        bar, misses = self.min_rate, counts.total - counts.passes
        wealth = sum(
            stake * ((bar + mended * (1 - bar)) / bar) ** counts.passes * (1 - mended) ** misses
            for mended, stake in _RATE_BETS.items()
        )
        return wealth * self.share >= 1 / RATE_ALPHA

    def _may_exceed(self, counts: Tally) -> bool:
        # With an improvement to fall back on, a rate that is too close to call is not paid for.
        is_close = counts.passes < (self.min_rate + CLOSE * (1 - self.min_rate)) * counts.total
        if self.settles_for_less and is_close and counts.total >= ROLLOUTS_IF_CLOSE:
            return False
        return evidence_above(counts, self.min_rate) > HOPELESS and counts.total < MAX_ROLLOUTS


class _Lead(NamedTuple):
    """A test that the fix beats its control, which bets that it mends a set share of the control's failures."""

    test: SequentialTest
    mended: float

    def follow(self, patched: Sequence[Passed], control: Sequence[Passed]) -> None:
        test = self.test
        while not test.is_won:
            rate = _CONTROL.after(sum(each is not False for each in control[: test.pairs]), test.pairs)
            test.bet = rate + self.mended * (1 - rate), rate
            if test.pairs == min(len(patched), len(control)):
                return
            test.add_pair(patched[test.pairs], control[test.pairs])


def guard_result(patched: list[Passed], control: list[Passed]) -> Result | None:
    """Whether a passing run does as well with a fix as without. None if that takes more rollouts."""
    counts, pairs = tally(patched), min(len(patched), len(control))
    harm = SequentialTest()
    harm.learn(zip(control, patched, strict=False), _GUARD_ALONE, _GUARD_WITH_FIX)
    if harm.is_won:
        return "breaks_guard"
    if counts.undecided > max(counts.fails, counts.passes / 4):
        return "undecided"
    if pairs and contrast(counts, tally(control), 2 * ALPHA).low > -GUARD_MARGIN:
        return "fixed"
    return "unsettled" if pairs >= GUARD_PAIRS else None


def guard_verdict(results: Sequence[Result | None]) -> Result | None:
    """Of several comparisons that must all hold. None if that takes more rollouts."""
    worst_first: tuple[Result | None, ...] = ("breaks_guard", "undecided", None, "unsettled", "fixed")
    return min(results, key=worst_first.index)
