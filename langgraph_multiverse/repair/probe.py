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

SURE, HOPELESS = 5, 2
"""The passes in a row after which a choice is known to be good, and the failures after which it is known to be bad."""


class DecisionProbe:
    """Redoes one step with a candidate, and counts it as a pass if the run passes once it has decided that way.

    A verifier may need the end of a run, so it is never shown these rollouts. Instead the step's choice is pasted into
    the run and played to the end. A choice that always ends the same way is soon known, and costs nothing more.
    Any other may only have put the decision off, so it is played on with the candidate. All this is a guess, which only
    chooses what to confirm.
    """

    def __init__(self, rollouts: Rollouts, run: Run, step: Step, good: Step | None = None) -> None:
        """`good` is the same step in a rollout, where it chose in a way that was seen to mend the run."""
        self.step = step
        self._rollouts = rollouts
        self._run = run
        self.donor: Run | None = None
        """The latest run that passed with a choice pasted in."""
        self._endings: dict[str, Tally] = defaultdict(Tally, {choice_of(step): Tally(fails=HOPELESS)})
        if good:
            self._endings[choice_of(good)] = Tally(passes=SURE)
        self._arms: dict[Fix, Arm] = {}
        self._results: dict[Fix, list[Passed]] = defaultdict(list)

    @property
    def matters(self) -> bool:
        """Whether some choice at this step has mended the run more than once."""
        return any(endings.passes > 1 for endings in self._endings.values())

    def tally(self, fix: Fix) -> Tally:
        return tally(self._results[fix])

    def draw(self, fix: Fix, count: int) -> Work[None]:
        for outcome in (yield from self._rollouts.draw([self._arm(fix)] * count, reuse=False)):
            self._results[fix].append((yield from self._passes(fix, outcome)))

    def _arm(self, fix: Fix) -> Arm:
        if fix not in self._arms:
            arm = self._rollouts.decision_arm(self._run, fix, self.step.index)
            self._arms[fix] = dataclasses.replace(arm, key=link(arm.key, "not judged"), is_judged=False)
        return self._arms[fix]

    def _passes(self, fix: Fix, outcome: Outcome) -> Work[Passed]:
        if outcome.need or outcome.run is None:
            return None
        redone = counterpart(self.step, outcome.run)
        if redone is None or not (paste := pasted(self.step, redone)):
            return False
        seen, arm = self._endings[choice := choice_of(redone)], self._arm(fix)
        if _is_good(seen) or (not seen.passes and seen.total >= HOPELESS):
            return None if seen.undecided == seen.total else bool(seen.passes)
        if seen.passes and seen.fails:
            [ended] = yield from self._rollouts.draw([self._rollouts.arm(self._run, arm.interventions + paste, arm.at)])
        else:
            [ended] = yield from self._rollouts.draw([self._rollouts.arm(self._run, paste)])
            self._endings[choice] += tally([] if ended.accident else [ended.passed])
        self.donor = ended.run if ended.passed and ended.run else self.donor
        return ended.passed


def _is_good(endings: Tally) -> bool:
    return endings.passes == endings.total >= SURE
