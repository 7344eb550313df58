"""Noticing early that an analysis lacks a sandbox, a stub or a user, and that more rollouts will not make up for it."""

from collections import Counter

from langgraph_multiverse.advice import advice_of
from langgraph_multiverse.analysis.rollouts.outcomes import Outcome

PATIENCE = 30
"""Live calls before it gives up. With the rollouts that are then under way, that stays within 50."""
FEWEST, SHARE = 4, 2 / 3
"""So many rollouts, and so large a share, must lack something. A verdict has to hold however those would have ended."""
_LACKS = ("blocked", "lacks_user", "outside_sandbox")
"""The codes of the needs that no further rollout will make up for."""


class EarlyStop:
    """Counts the rollouts that lack something. After one has passed it never stops: that shows a way to the end."""

    def __init__(self) -> None:
        self._lacks: Counter[str] = Counter()
        self._fails = self._passes = 0

    def note(self, outcome: Outcome) -> None:
        """Count one outcome."""
        if outcome.need and (outcome.seemed is not None or advice_of(outcome.need).code in _LACKS):
            self._lacks[outcome.need] += 1
        elif outcome.cost.model_calls:  # One with no live call only repeats the record.
            self._fails += outcome.passed is False
            self._passes += outcome.passed is True

    def reason(self, calls: int) -> str | None:
        """What is missing, if that is reason to stop after so many live calls."""
        lacking = self._lacks.total()
        if calls < PATIENCE or self._passes or lacking < max(FEWEST, SHARE * (lacking + self._fails)):
            return None
        return self._lacks.most_common(1)[0][0]
