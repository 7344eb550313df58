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
"""The chance of calling anything fixed, over all candidates for one run, that does not exceed the stated rate."""
HOPELESS = 0.05
MAX_ROLLOUTS = 200
MAX_SCREENED = 30
PAIRS_FOR_A_TIE, TIE = 40, 0.05
GUARD_PAIRS = 60
GUARD_MARGIN = 0.25
"""A guard that fails now and then by itself holds if the fix is shown to cost it less than this."""
_SCREENED_FIX = Prior(0.97, 8)
"""A fix is confirmed only after it has passed a screen of about that many rollouts."""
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
        return lean > 0 if abs(lean) >= self.bar or counts.total >= MAX_SCREENED else None

    def wanted(self, counts: Tally) -> int:
        """One rollout until things look well, then as many as could decide."""
        lean = self._lean(counts)
        return math.ceil((self.bar - lean) / math.log(self.good / self.poor)) if lean > 0 else 1

    def _lean(self, counts: Tally) -> float:
        misses = (counts.total - counts.passes) * math.log((1 - self.good) / (1 - self.poor))
        return counts.passes * math.log(self.good / self.poor) + misses


@dataclass
class Confirmation:
    """Two tests by betting, valid at every look: the fix exceeds `min_rate`, and it beats the control."""

    min_rate: float
    share: float
    """This candidate's part of the error rates."""
    expected_control: float = 0.3
    patched: list[Passed] = field(default_factory=list)
    control: list[Passed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._test = SequentialTest(self.share)
        self.observe([], [])

    @property
    def p_value(self) -> float:
        return self._test.p_value

    def observe(self, patched: Sequence[Passed], control: Sequence[Passed]) -> None:
        self.patched += patched
        self.control += control
        pairs = [*zip(self.patched, self.control, strict=False)][self._test.pairs :]
        self._test.learn(pairs, _SCREENED_FIX, Prior(self.expected_control, 3))

    def wanted(self, width: int) -> tuple[int, int]:
        """How many more patched and control rollouts to draw: no more than the best of luck would need."""
        counts = tally(self.patched)
        more = next((n for n in range(width) if self._exceeds(counts + Tally(passes=n))), width)
        if self._test.is_won:
            return more, 0
        pairs = min(self._test.pairs_to_win(), width)
        # The control waits until the rate is shown, so that a weak candidate costs none.
        return (more, 0) if more else (max(0, len(self.control) + pairs - len(self.patched)), pairs)

    def result(self) -> Result | None:
        counts, control = tally(self.patched), tally(self.control)
        if not self._exceeds(counts):
            if evidence_above(counts, self.min_rate) > HOPELESS and counts.total < MAX_ROLLOUTS:
                return None
            hopeful = Tally(passes=counts.passes + counts.undecided, fails=counts.fails)
            if counts.undecided and evidence_above(hopeful, self.min_rate) > HOPELESS:
                return "undecided"
            return "weak" if counts.total < MAX_ROLLOUTS else "unsettled"
        if self._test.is_won:
            return "fixed"
        lead = counts.passes / counts.total - 1 + control.fails / max(control.total, 1)
        tied = self._test.wealth < HOPELESS * self.share or (control.total >= PAIRS_FOR_A_TIE and lead < TIE)
        if not tied and control.total < MAX_ROLLOUTS:
            return None
        return "undecided" if control.undecided else "no_better" if tied else "unsettled"

    def _exceeds(self, counts: Tally) -> bool:
        return evidence_above(counts, self.min_rate) * self.share >= 1 / RATE_ALPHA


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
