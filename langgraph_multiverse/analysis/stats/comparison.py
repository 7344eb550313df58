"""Whether an arm passes more often than its control: one test for a fixed sample, and one that may stop at any time.

In both, an undecided rollout counts against whatever is being claimed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from langgraph_multiverse.analysis.stats.statistics import ALPHA, Passed
from langgraph_multiverse.records.analysis import Tally

Comparison = Literal["better", "worse", "inconclusive"]

Bet = tuple[float, float]
"""The pass rates that are expected of the arm and of its control."""

LEAST_GAIN = 0.01
"""In log wealth a pair. It keeps the number of pairs that a hopeless bet asks for finite."""


def compare(arm: Tally, control: Tally, alpha: float = ALPHA) -> Comparison:
    """Whether an arm is better or worse than its control, on numbers of rollouts that were fixed beforehand.

    Each direction gets half of `alpha`. It is Fisher's exact test, since Newcombe's interval errs more often than it
    says on few rollouts.
    """
    return (
        "better" if _beats(arm, control, alpha / 2) else "worse" if _beats(control, arm, alpha / 2) else "inconclusive"
    )


def _beats(first: Tally, second: Tally, alpha: float) -> bool:
    from scipy.stats import fisher_exact  # Slow to import, and an attribution or a repair never needs it.

    table = [[first.passes, first.total - first.passes], [second.total - second.fails, second.fails]]
    return bool(fisher_exact(table, alternative="greater").pvalue <= alpha)


class Prior(NamedTuple):
    """A pass rate that is expected beforehand, and how many rollouts that expectation is worth."""

    rate: float
    weight: float

    def after(self, passes: int, total: int) -> float:
        """The rate that is expected once these rollouts have been seen."""
        return (passes + self.weight * self.rate) / (total + self.weight)


@dataclass
class SequentialTest:
    """A test by betting that an arm beats its control. It holds however often it is looked at.

    Rollouts are paired in the order that they are added, and each pair multiplies `wealth` by the outcome of the
    `bet` that stood before either was seen. If the arm is no better, wealth is not expected to grow, so the chance
    that it ever reaches 1/alpha is at most alpha times what it began as. Tests that begin with 1 between them
    thus share one error rate. A poor bet costs power, never validity.
    """

    wealth: float = 1.0
    bet: Bet = (0.5, 0.5)
    """By default nothing is bet."""
    waiting: list[Passed] = field(default_factory=list)
    waiting_controls: list[Passed] = field(default_factory=list)
    """The rollouts that have no partner yet."""
    pairs: int = 0
    _bets: list[Bet] = field(default_factory=list)
    _passes: int = 0
    _control_passes: int = 0

    @property
    def p_value(self) -> float:
        return 1 / max(self.wealth, 1.0)

    @property
    def is_won(self) -> bool:
        return self.wealth >= 1 / ALPHA

    def add(self, passed: Passed, *, control: bool) -> None:
        """Add one rollout of the arm or of its control. It counts once the other side has a partner for it."""
        (side := self.waiting_controls if control else self.waiting).append(passed)
        if len(side) > len(self._bets):
            self._bets.append(self.bet)
        if self.waiting and self.waiting_controls:
            one, other = self.waiting.pop(0), self.waiting_controls.pop(0)
            self.wealth *= pair_evidence(one, other, *self._bets.pop(0))
            self.pairs += 1
            self._passes += one is True
            self._control_passes += other is not False

    def add_pair(self, passed: Passed, control: Passed) -> None:
        self.add(passed, control=False)
        self.add(control, control=True)

    def learn(self, pairs: Iterable[tuple[Passed, Passed]], arm: Prior, control: Prior) -> None:
        """Add pairs until the test is won, each with a bet from the priors and the pairs before it."""
        for pair in pairs:
            if not self.is_won:
                self._bet_from(arm, control)
                self.add_pair(*pair)
        self._bet_from(arm, control)

    def pairs_to_win(self, elsewhere: float = 0.0) -> int:
        """The fewest pairs that could still win it, at the present bet.

        `elsewhere` is wealth that other tests hold for the same claim.
        """
        missing = -math.log(ALPHA * max(self.wealth + elsewhere, 1e-9))
        return max(1, math.ceil(missing / max(math.log(pair_evidence(True, False, *self.bet)), LEAST_GAIN)))

    def _bet_from(self, arm: Prior, control: Prior) -> None:
        self.bet = arm.after(self._passes, self.pairs), control.after(self._control_passes, self.pairs)


def pair_evidence(first: Passed, second: Passed, first_rate: float, second_rate: float) -> float:
    """What one more pair multiplies the wealth by, for the claim that the first arm passes more often.

    The rates are a bet, placed before the pair was seen. A poor one costs power, never validity: against their
    midpoint, the expected factor is at most 1 for any two true rates in the other order.
    """
    if first_rate <= second_rate:
        return 1.0
    middle = (first_rate + second_rate) / 2
    one = first_rate / middle if first is True else (1 - first_rate) / (1 - middle)
    return one * ((1 - second_rate) / (1 - middle) if second is False else second_rate / middle)
