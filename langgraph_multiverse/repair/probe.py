"""Screening candidates at the one decision that is known to matter, for one call a rollout."""

import dataclasses
from collections import defaultdict

from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome, counterpart
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.statistics import Passed, tally
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.repair.candidates.decisions import choice_of, pasted
from langgraph_multiverse.repair.changes import Fix
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import link


class DecisionProbe:
    """Redoes one step with a candidate, and counts it as a pass if the run passes once it has decided that way.

    A verifier may need the end of a run, so it is never shown these rollouts. Each different choice is pasted into the
    run and played to the end once, and is known from then on. That is a guess, which only chooses what to confirm.
    """

    def __init__(self, rollouts: Rollouts, run: Run, step: Step, good: Step | None = None) -> None:
        """`good` is the same step in a rollout, where it chose in a way that was seen to mend the run."""
        self.step = step
        self._rollouts = rollouts
        self._run = run
        self._choices: dict[str, Passed] = {choice_of(step): False}
        if good:
            self._choices[choice_of(good)] = True
        self._arms: dict[Fix, Arm] = {}
        self._results: dict[Fix, list[Passed]] = defaultdict(list)

    def tally(self, fix: Fix) -> Tally:
        return tally(self._results[fix])

    def draw(self, fix: Fix, count: int) -> Work[None]:
        for outcome in (yield from self._rollouts.draw([self._arm(fix)] * count, reuse=False)):
            self._results[fix].append((yield from self._passes(outcome)))

    def _arm(self, fix: Fix) -> Arm:
        if fix not in self._arms:
            arm = self._rollouts.decision_arm(self._run, fix, self.step.index)
            self._arms[fix] = dataclasses.replace(arm, key=link(arm.key, "not judged"), is_judged=False)
        return self._arms[fix]

    def _passes(self, outcome: Outcome) -> Work[Passed]:
        if outcome.need or outcome.run is None:
            return None
        redone = counterpart(self.step, outcome.run)
        if redone is None or not (paste := pasted(self.step, redone)):
            return False
        if (choice := choice_of(redone)) not in self._choices:
            [ended] = yield from self._rollouts.draw([self._rollouts.arm(self._run, paste)])
            if ended.accident:
                return None
            self._choices[choice] = ended.passed
        return self._choices[choice]
