"""A search's rollouts as numbers, and how far their likeness to the run can be believed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln

from langgraph_multiverse.analysis.stats.statistics import Passed, tally
from langgraph_multiverse.records.analysis import Tally

DISTRUST = 2.0
"""The Bayes factor from which a decision that was made alike counts as made otherwise."""


class Sample(NamedTuple):
    """One rollout: where it started, where it left the run, and how it ended."""

    fork: int
    departed: int
    """The first decision that came out differently from the run's; n if none did."""
    passed: Passed
    unlike: int = 0
    """The first that did something else, and not only the same in other words. It is never before `departed`."""


def reached(samples: Sequence[Sample], fork: int) -> Tally:
    """The tally of the rollouts that started at this fork, or got to it by repeating the run."""
    return tally(sample.passed for sample in samples if sample.fork <= fork <= sample.departed)


def misleading(samples: Sequence[Sample], n: int) -> NDArray[np.bool_]:
    """The decisions after which rollouts that only seemed to repeat the run pass more often than those that kept it."""
    counts = np.zeros((2, 2, n))
    for fork, departed, passed, unlike in samples:
        counts[0, int(passed is False), departed:unlike] += 1
        counts[1, int(passed is False), max(fork - 1, 0) : departed] += 1
    (passes, fails), (kept_passes, kept_fails) = counts
    apart = betaln(passes + 1, fails + 1) + betaln(kept_passes + 1, kept_fails + 1)
    together = betaln(passes + kept_passes + 1, fails + kept_fails + 1)
    return np.asarray((apart - together > np.log(DISTRUST)) & (passes * kept_fails > kept_passes * fails))


def left_at(sample: Sample, misleads: NDArray[np.bool_]) -> int:
    """The first decision that the sample is not believed to have repeated."""
    doubted = (decision for decision in range(sample.departed, sample.unlike) if misleads[decision])
    return next(doubted, max(sample.departed, sample.unlike))
