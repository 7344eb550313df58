"""A test by betting, for each of a run's decisions, that deciding otherwise beats keeping it.

Every bet is placed before its rollouts are seen, and all are staked from one purse of 1. A dropped suspect returns
no more than its stake. So the chance that any innocent decision's wealth ever reaches 1/alpha is at most alpha.
"""

from langgraph_multiverse.analysis.stats.comparison import SequentialTest
from langgraph_multiverse.analysis.stats.samples import Sample

STANDING, STANDING_BET = 0.3, (0.5, 0.06)
"""The part of the purse that is spread over all decisions from the start. False leads cannot use it up."""
STAKE = 0.8
"""The part of the rest that a new suspect gets."""
REFUND = 0.9
"""The part of a dropped suspect's remaining stake that goes back to the purse."""


class Bets:
    """The purse, and two sequential tests for each decision: a standing one, and one for when it is the suspect."""

    def __init__(self, n: int) -> None:
        self.suspect: int | None = None
        self.named = [SequentialTest(0.0, STANDING_BET) for _ in range(n)]
        """These grow only while their decision is the suspect."""
        self._standing = [SequentialTest(STANDING / n, STANDING_BET) for _ in range(n)]
        self._stakes = [0.0] * n
        self._purse = 1 - STANDING

    def wealth(self, decision: int) -> float:
        """The evidence against a decision. At 1/alpha it is confirmed as the culprit."""
        return self.named[decision].wealth + self._standing[decision].wealth

    def pairs_to_win(self, decision: int) -> int:
        """The fewest pairs of rollouts that could still confirm it."""
        return self.named[decision].pairs_to_win(self._standing[decision].wealth)

    def name(self, suspect: int | None) -> None:
        """Make a decision the suspect, and move the stakes of earlier suspects to it."""
        if suspect is not None and suspect != self.suspect:
            for decision, test in enumerate(self.named):
                self._move(-REFUND * min(self._stakes[decision], test.wealth), decision)
            # A rollout that still waits for a partner has been seen, so new money cannot ride on it.
            self.named[suspect] = SequentialTest(self.named[suspect].wealth, STANDING_BET)
            self._move(STAKE * self._purse, suspect)
        self.suspect = suspect

    def observe(self, sample: Sample, *, is_reworded: bool) -> None:
        """Settle the bets on one rollout.

        It kept the decision before its fork and each that it repeated, and made the next otherwise. If it only reworded
        that one, it counts for neither side there. That is known before its outcome.
        """
        for decision in range(max(sample.fork - 1, 0), min(sample.departed + (not is_reworded), len(self.named))):
            self._standing[decision].add(sample.passed, control=decision < sample.departed)
            if decision == self.suspect:
                self.named[decision].add(sample.passed, control=decision < sample.departed)

    def _move(self, amount: float, decision: int) -> None:
        """Stake this amount from the purse on a decision. A negative one is taken back."""
        self._stakes[decision] += amount
        self.named[decision].wealth += amount
        self._purse -= amount
