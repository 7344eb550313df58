"""Intervals, and sequential tests of one rate, as pure functions of counts.

An undecided rollout always counts against whatever is being claimed. Each `evidence_*` function returns an
e-value: if its claim is false, the chance that it ever reaches 1/alpha is at most alpha, however often one
looks.
"""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import betaincinv, ndtri, xlog1py, xlogy

from langgraph_multiverse.records.analysis import Estimate, Tally

Passed = bool | None
"""How one rollout ended; None if undecided."""

ALPHA = 0.05
"""The error rate of every verdict and interval, unless a caller divides it."""

_GRID = (np.arange(40) + 0.5) / 40
# Rising towards 1: the effects worth finding are large, and a flat prior would spend rollouts on tiny ones.
_PRIOR = np.log(_GRID / _GRID.sum())
_RATES = np.linspace(0, 1, 2001)


def tally(results: Iterable[Passed]) -> Tally:
    """Count passes, failures and undecided rollouts."""
    ended = list(results)
    return Tally(passes=ended.count(True), fails=ended.count(False), undecided=ended.count(None))


def rate(counts: Tally, alpha: float = ALPHA) -> Estimate:
    """The pass rate with its Clopper-Pearson interval, for a number of rollouts that was fixed beforehand."""
    passes, fails, undecided = counts.passes, counts.fails, counts.undecided
    low = betaincinv(passes, fails + undecided + 1, alpha / 2) if passes else 0.0
    high = betaincinv(passes + undecided + 1, fails, 1 - alpha / 2) if fails else 1.0
    return Estimate(value=_share(counts), low=float(low), high=float(high))


def running_rate(counts: Tally, alpha: float = ALPHA) -> Estimate:
    """The pass rate with an interval that holds at every look at once (a confidence sequence)."""
    low = _not_rejected(counts.passes, counts.fails + counts.undecided, alpha)[0]
    high = _not_rejected(counts.passes + counts.undecided, counts.fails, alpha)[1]
    return Estimate(value=_share(counts), low=low, high=high)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`first - second` for independent estimates, by Newcombe's rule of combining their intervals."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value=value, low=max(-1.0, value - below), high=min(1.0, value + above))


def contrast(first: Tally, second: Tally, alpha: float = ALPHA, *, running: bool = False) -> Estimate:
    """The difference of two pass rates. `running` is for counts whose number depended on the results."""
    interval = running_rate if running else _wilson
    least = difference(interval(_settled(first, False), alpha), interval(_settled(second, True), alpha))
    most = difference(interval(_settled(first, True), alpha), interval(_settled(second, False), alpha))
    return Estimate(value=_share(first) - _share(second), low=least.low, high=most.high)


def evidence_above(counts: Tally, bar: float) -> float:
    """The e-value that the pass rate is above `bar`."""
    return _evidence(counts.passes, counts.fails + counts.undecided, bar)


def evidence_below(counts: Tally, bar: float) -> float:
    """The e-value that the pass rate is below `bar`."""
    return _evidence(counts.fails, counts.passes + counts.undecided, 1 - bar)


def odds_of_change(before: Tally, after: Tally) -> float:
    """The Bayes factor, under Jeffreys' prior, that two sets of rollouts do not end in the same way."""
    return math.exp(min(_log_chance(before) + _log_chance(after) - _log_chance(before + after), 600))


def entropy(probability: float) -> float:
    """Binary entropy, in bits."""
    return abs(float(xlogy(probability, probability) + xlog1py(1 - probability, -probability))) / math.log(2)


def _log_chance(counts: Tally) -> float:
    """The log probability of these outcomes in their order, under Jeffreys' prior."""
    ways = sum(math.lgamma(count + 0.5) - math.lgamma(0.5) for count in (counts.passes, counts.fails, counts.undecided))
    return ways + math.lgamma(1.5) - math.lgamma(counts.total + 1.5)


def _wilson(counts: Tally, alpha: float) -> Estimate:
    """The pass rate with Wilson's interval, which Newcombe's rule is made for. With `rate` it is far too cautious."""
    if not counts.total:
        return Estimate(value=0.5, low=0.0, high=1.0)
    share, spread = _share(counts), float(ndtri(alpha / 2)) ** 2 / counts.total
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(value=share, low=max(0.0, centre - half), high=min(1.0, centre + half))


def _evidence(hits: int, misses: int, bar: float) -> float:
    """The likelihood ratio of the rates above `bar`, mixed by `_PRIOR`, against `bar` itself."""
    rates = bar + (1 - bar) * _GRID
    ratios = hits * np.log(rates / bar) + misses * np.log1p(-_GRID) + _PRIOR
    return float(np.exp(np.minimum(ratios, 600)).sum())


def _not_rejected(passes: int, fails: int, alpha: float) -> tuple[float, float]:
    """The lowest and the highest pass rate that a mixture test at this `alpha` leaves standing."""
    # Jeffreys' prior, which favours the rates near 0 and 1 that forks usually have.
    mixture = math.lgamma(passes + 0.5) + math.lgamma(fails + 0.5) - math.lgamma(passes + fails + 1)
    likelihood = xlogy(passes, _RATES) + xlog1py(fails, -_RATES)
    kept = np.flatnonzero(likelihood >= mixture - math.log(math.pi) + math.log(alpha))
    return float(_RATES[max(kept[0] - 1, 0)]), float(_RATES[min(kept[-1] + 1, len(_RATES) - 1)])


def _share(counts: Tally) -> float:
    """The share of passes among the decided rollouts, or a half if there are none."""
    decided = counts.passes + counts.fails
    return counts.passes / decided if decided else 0.5


def _settled(counts: Tally, as_passes: bool) -> Tally:
    """The tally with its undecided rollouts counted all as passes, or all as failures."""
    passes = counts.passes + counts.undecided * as_passes
    return Tally(passes=passes, fails=counts.total - passes)
