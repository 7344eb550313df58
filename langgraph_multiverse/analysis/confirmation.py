"""Drawing fresh rollouts of an arm and its control until the sequential test is won or hopeless."""

from collections.abc import Iterator
from itertools import count

from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.comparison import Prior, SequentialTest
from langgraph_multiverse.analysis.stats.statistics import contrast
from langgraph_multiverse.records.analysis import Estimate
from langgraph_multiverse.sync_async import Work

MAX_PAIRS = 24
"""An arm that needs more pairs than this has too small an effect to be called a cause."""
HOPELESS = 0.1
"""A test is given up when only this share of its stake is left."""
_ARM, _CONTROL = Prior(0.8, 2), Prior(0.05, 2)
"""An arm comes here because it seemed to mend a run that otherwise fails."""


def shares() -> Iterator[float]:
    """Parts of the error rate for one attempt after another. They add up to 1."""
    yield 0.8
    yield from (0.2 / (attempt * (attempt + 1)) for attempt in count(1))


def confirm(rollouts: Rollouts, arm: Arm, control: Arm, share: float) -> Work[tuple[Estimate, float] | None]:
    """The arm's effect and its p-value, or None if it does not beat the control."""
    test = SequentialTest(share)
    while test.wealth > HOPELESS * share and test.pairs < MAX_PAIRS:
        seen, seen_control = rollouts.tally(arm), rollouts.tally(control)
        test.bet = _ARM.after(seen.passes, seen.total), _CONTROL.after(seen_control.passes, seen_control.total)
        if test.bet[0] <= test.bet[1]:
            break
        outcomes = yield from rollouts.draw([arm, control] * max(1, rollouts.concurrency // 2))
        for one, other in zip(outcomes[::2], outcomes[1::2], strict=True):
            test.add_pair(one.passed, other.passed)
        effect = contrast(rollouts.tally(arm), rollouts.tally(control))
        # The effect is shown beside the verdict, so its interval must not seem to contradict it.
        if test.is_won and effect.low > 0:
            return effect, test.p_value
    return None
