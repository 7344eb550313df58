"""Storing a few rollouts as threads of their own, to look at and compare. Of the others only the outcome is stored."""

from contextlib import suppress

from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.checked_runs import CheckedRuns
from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.roller import Roller
from langgraph_multiverse.errors import NotFoundError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work, blocking

TRIES_FOR_A_PASS = 12
"""With so many, an arm that passes a third of the time gives a passing rollout 99 times in 100."""


class ExampleRollouts:
    """The rollouts that are kept whole, each under its arm and a role, where a later analysis finds it again."""

    def __init__(self, history: History, runs: CheckedRuns, roller: Roller, meter: BudgetMeter) -> None:
        self.rolled = 0
        """The rollouts that were drawn only to get an example. They are paid for, and are no evidence."""
        self._history = history
        self._runs = runs
        self._roller = roller
        self._meter = meter

    def keep_passing(self, arm: Arm, name: str) -> Work[Run | None]:
        """A stored rollout of the arm that passes: one kept earlier, one still in memory, or else a new one."""
        roller, wants_world = self._roller, self._runs[arm.run].scorer(arm).verifier.wants_world
        kept = yield from self.kept(arm, "passing")
        if kept is not None and not wants_world and (yield from roller.judge(arm, kept)).passed:
            return kept
        for _ in range(TRIES_FOR_A_PASS):
            if arm in roller.passing or self._meter.lacking(arm.price):
                break
            self.rolled += 1
            yield from roller.roll(arm, here=True)
        if arm not in roller.passing:
            return None
        return (yield from self.keep(arm, "passing", roller.passing[arm], name=name))

    def keep(
        self, arm: Arm, role: str, rolled: Run, *, name: str | None = None, branch: Branch | None = None
    ) -> Work[Run | None]:
        """Store a rollout as a replay of `branch`, or of a new one with this `name`. None if its sandbox fails."""
        if (kept := (yield from self._runs[arm.run].runner.keep(rolled, name, branch))) is None:
            return None
        cache = self._runs.cache(arm)
        cache.keep(f"{arm.key} {role}", kept.thread_id)
        yield from blocking(cache.save, self._meter.models)
        return kept

    def kept(self, arm: Arm, role: str) -> Work[Run | None]:
        """The rollout that was stored under this arm and role, unless its thread has been deleted."""
        if thread_id := self._runs.cache(arm).kept(f"{arm.key} {role}"):
            with suppress(NotFoundError):
                return (yield from blocking(self._history.run, thread_id))
        return None
