"""A sequential test, on fresh rollouts, that one arm passes more often than another."""

from collections.abc import Iterator
from itertools import count

from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.statistics import ALPHA, contrast, pair_evidence
from langgraph_multiverse.records.analysis import Estimate, Tally
from langgraph_multiverse.sync_async import Work

MAX_PAIRS = 24
HOPELESS = 0.1


def shares() -> Iterator[float]:
    """Parts of the error rate for one attempt after another. They add up to 1."""
    yield 0.8
    yield from (0.2 / (attempt * (attempt + 1)) for attempt in count(1))


def confirm(rollouts: Rollouts, arm: Arm, control: Arm, share: float) -> Work[tuple[Estimate, float] | None]:
    """The arm's effect and its p-value, or None if it does not beat the control."""
    evidence, pairs = 1.0, 0
    while evidence > HOPELESS and pairs < MAX_PAIRS:
        bet = _guess(rollouts.tally(arm), 0.8), _guess(rollouts.tally(control), 0.05)
        if bet[0] <= bet[1]:
            break
        width = max(1, rollouts.concurrency // 2)
        outcomes = yield from rollouts.draw([arm, control] * width)
        for one, other in zip(outcomes[::2], outcomes[1::2], strict=True):
            evidence *= pair_evidence(one.passed, other.passed, *bet)
        pairs += width
        effect = contrast(rollouts.tally(arm), rollouts.tally(control))
        if evidence * share >= 1 / ALPHA and effect.low > 0:
            return effect, 1 / (evidence * share)
    return None


def _guess(counts: Tally, prior: float) -> float:
    return (counts.passes + 2 * prior) / (counts.total + 2)
