"""Pairs of rollouts, one of each version on the same run, as a test that may be looked at after every pair."""

from dataclasses import dataclass

import numpy as np

from langgraph_multiverse.analysis.stats.statistics import Passed
from langgraph_multiverse.records.analysis import Estimate

_STAKES = np.array([0.15, 0.3, 0.45, 0.6, 0.9])
_WEIGHTS = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
"""Wealth is spread over these bets. The middle one is best for a change of 20 points in a pass rate near a half."""
_MEANS = np.linspace(-0.99, 0.99, 199)
"""The differences that an interval is made of, a point apart."""


@dataclass
class Pairs:
    """Counts of the pairs in which the first did worse, the same, and better. Undecided ones count against a claim."""

    at_worst: tuple[int, int, int] = (0, 0, 0)
    at_best: tuple[int, int, int] = (0, 0, 0)

    @property
    def total(self) -> int:
        return sum(self.at_worst)

    def add(self, first: Passed, second: Passed) -> None:
        """Count one pair, both as badly and as well for the first as its undecided rollouts could have ended."""
        self.at_worst = _counted(self.at_worst, (first is True) - (second is not False))
        self.at_best = _counted(self.at_best, (first is not False) - (second is True))

    def evidence_above(self, mean: float) -> float:
        """The e-value that the first's pass rate is above the second's plus `mean`."""
        return _wealth(self.at_worst, mean)

    def evidence_below(self, mean: float) -> float:
        """The e-value that the first's pass rate is below the second's plus `mean`."""
        return _wealth(self.at_best[::-1], -mean)

    def difference(self, alpha: float) -> Estimate:
        """The first's pass rate less the second's, with the interval that neither test rules out."""
        low = max((mean for mean in _MEANS if self.evidence_above(mean) >= 2 / alpha), default=-1.0)
        high = min((mean for mean in _MEANS if self.evidence_below(mean) >= 2 / alpha), default=1.0)
        gain = sum(counts[2] - counts[0] for counts in (self.at_worst, self.at_best)) / 2
        return Estimate(value=gain / max(self.total, 1), low=round(float(low), 2), high=round(float(high), 2))


def _counted(counts: tuple[int, int, int], difference: int) -> tuple[int, int, int]:
    return counts[0] + (difference < 0), counts[1] + (difference == 0), counts[2] + (difference > 0)


def _wealth(counts: tuple[int, int, int], mean: float) -> float:
    """What a stake of 1 has become, bet on the pairs' differences averaging more than `mean`."""
    # Scaled so that the worst pair cannot lose more than the stake.
    factors = 1 + (_STAKES / max(1 + mean, 1))[:, None] * (np.array([-1, 0, 1]) - mean)
    return float(_WEIGHTS @ np.exp(np.minimum(np.log(factors) @ counts, 600)))
