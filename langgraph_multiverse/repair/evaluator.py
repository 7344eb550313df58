"""Trying fixes on one run: quick screens, the confirmation, and the check that a passing run still passes."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from langgraph_multiverse.advice import joined, way_out
from langgraph_multiverse.analysis.confirmation import shares
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, actions_of, acts
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.statistics import Passed, running_rate, tally
from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.records.analysis import Point, Tally
from langgraph_multiverse.records.interventions import Intervention, ToolMask
from langgraph_multiverse.records.repair import Result, Trial
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.repair.changes import Fix, TextChange, changes
from langgraph_multiverse.repair.rules import Rules, scope_of
from langgraph_multiverse.repair.sequential import Confirmation, Screen, guard_result, guard_verdict
from langgraph_multiverse.sync_async import Work

Care = Literal["hasty", "fair", "strict"]

_FINDINGS: dict[Result, str] = {
    "fixed": "",
    "weak": " That is too few.",
    "no_better": " That is no better than running it again.",
    "unsettled": " That is too close to call. Lower " + way_out("min_rate") + " if that rate will do.",
    "undecided": " The rest could not be judged.",
    "breaks_guard": " It breaks this run.",
}
_LIKENESSES = ((), ("tools",), ("actions",))
"""What a guard's rollout must have in common with the record, beside passing: nothing, its tools, or their calls."""


class FixEvaluator:
    """Measures fixes on one run, which either failed or is a guard. It remembers what it has measured."""

    def __init__(self, rollouts: Rollouts, run: Run, min_rate: float, allow: Collection[str]) -> None:
        self.rollouts = rollouts
        self.run = run
        self.min_rate = min_rate
        self.curve: Sequence[Point] = ()
        """What attribution saw of plain redoing. It sets how many passes a screen asks for."""
        self._rules = Rules(run, allow)
        self._shares = shares()
        self._changes: dict[Intervention, list[TextChange]] = {}
        self._trials: dict[Fix, Trial] = {}

    @property
    def tools_used(self) -> set[str]:
        return {call.name for call in acts(self.run, ())}

    def changes(self, intervention: Intervention) -> list[TextChange]:
        if intervention not in self._changes:
            self._changes[intervention] = changes(self.rollouts.runner(self.run), intervention)
        return self._changes[intervention]

    def objection(self, fix: Fix) -> str | None:
        return self._rules.objection([change for each in fix for change in self.changes(each)])

    def fitting(self, fix: Fix) -> Fix:
        """The part of a fix that finds something to change in this run."""
        found = []
        for intervention in fix:
            try:
                self.changes(intervention)
            except InterventionError:
                continue
            found.append(intervention)
        return tuple(found)

    def order(self, fix: Fix) -> tuple[bool, int, int]:
        """The one meaning of "smaller": agent scope first, then fewer interventions, then fewer characters."""
        return scope_of(fix) != "agent", len(fix), sum(self.changes(each)[0].size for each in fix)

    def arm(self, fix: Fix) -> Arm:
        return self.rollouts.arm(self.run, fix)

    def tally(self, fix: Fix) -> Tally:
        return tally(outcome.passed for outcome in self.rollouts.outcomes(self.arm(fix)))

    def background(self, step: int = 0) -> float:
        """About how often the run passes when it is only redone from this step."""
        counts = next((point.tally for point in self.curve if point.step >= step), Tally())
        return (counts.passes + 1) / (counts.total + 3)

    def screen(self, fix: Fix, care: Care = "fair") -> Work[bool]:
        """Whether the fix looks good. Rollouts of earlier screens count, so asking again is free."""
        return self._screen(self.arm(fix), care, lambda: self.tally(fix))

    def _screen(self, arm: Arm, care: Care, counted: Callable[[], Tally]) -> Work[bool]:
        ceiling = 0.87 * self.min_rate
        poor = ceiling if care == "strict" else min(max(1.4 * self.background(arm.step), 0.1), ceiling)
        screen = Screen(poor, 1 - (1 - self.min_rate) / 3, 2.0 if care == "hasty" else 3.0)
        while (verdict := screen.verdict(counts := counted())) is None:
            yield from self.rollouts.draw([arm] * min(screen.wanted(counts), self.rollouts.concurrency))
        return verdict

    def missing_stub(self, fix: Fix) -> str | None:
        """A masked tool answers with an error. If the rest of the fix is blocked there, that may be all it is for."""
        for mask in (each for each in fix if isinstance(each, ToolMask) and len(fix) > 1):
            for outcome in self.rollouts.outcomes(self.arm(tuple(each for each in fix if each != mask))):
                if outcome.blocked and outcome.blocked == mask.target.tool:
                    return outcome.need
        return None

    def screened(self, fix: Fix) -> Trial:
        """The trial of a fix that a screen turned down."""
        counts = self.tally(fix)
        return self._trial("undecided" if counts.undecided >= max(counts.fails, 1) else "weak", fix, counts, Tally())

    def confirm(self, fix: Fix) -> Work[Trial]:
        """Only once, and on rollouts drawn now: a fix is shipped to the agent as it is today."""
        if fix not in self._trials:
            arm = self.arm(fix)
            control = self.rollouts.arm(self.run, at=arm.at)
            test = Confirmation(self.min_rate, next(self._shares), self.background(arm.step))
            while (result := test.result()) is None:
                patched, unpatched = test.wanted(self.rollouts.concurrency)
                drawn = yield from self.rollouts.draw([arm] * patched + [control] * unpatched, reuse=False)
                test.observe([each.passed for each in drawn[:patched]], [each.passed for each in drawn[patched:]])
            trial = self._trial(result, fix, tally(test.patched), tally(test.control))
            self._trials[fix] = trial.model_copy(update={"p_value": test.p_value})
        return self._trials[fix]

    def mends(self, fix: Fix) -> Work[Trial]:
        """Try a fix that was found on another run."""
        if not (fix := self.fitting(fix)):
            return self._untried("invalid", "The fix matches nothing in this run.")
        if objection := self.objection(fix):
            return self._untried("refused", objection)
        return (yield from self.confirm(fix)) if (yield from self.screen(fix)) else self.screened(fix)

    def survives(self, fix: Fix) -> Work[Trial]:
        """Whether this run, which passed, does as well with the fix as without, and does the same."""
        if scope_of(fix) == "run" or not (fix := self.fitting(fix)):
            return self._untried("fixed", "The fix changes nothing in this run.")
        arm = self.arm(fix)
        recorded = actions_of(self.run, arm.policy.pure_tools)

        def seen(side: Arm, *alike: str) -> list[Passed]:
            outcomes = self.rollouts.outcomes(side)
            return [each.passed and all(getattr(each, name) == recorded[name] for name in alike) for each in outcomes]

        if (yield from self._screen(arm, "strict", lambda: tally(seen(arm, "actions")))):
            return self._trial("fixed", fix, self.tally(fix), Tally())
        # What a guard does may vary by itself. The coarser comparisons then still tell.
        control = self.rollouts.arm(self.run, at=arm.at)
        while True:
            scored, *acted = (guard_result(seen(arm, *alike), seen(control, *alike)) for alike in _LIKENESSES)
            counts = tally(seen(arm)), tally(seen(control))
            if scored != "breaks_guard" and "breaks_guard" in acted:
                return self._trial("breaks_guard", fix, *counts, " But it changes which calls this run makes.")
            if result := guard_verdict([scored, *acted]):
                return self._trial(result, fix, *counts)
            goal = min(each.total for each in counts) + max(1, self.rollouts.concurrency // 2)
            yield from self.rollouts.draw([arm] * (goal - counts[0].total) + [control] * (goal - counts[1].total))

    def _untried(self, result: Result, note: str) -> Trial:
        return Trial(thread_id=self.run.thread_id, result=result, note=note)

    def _trial(self, result: Result, fix: Fix, patched: Tally, control: Tally, finding: str = "") -> Trial:
        against = f", against {control.passes} of {control.total} without it" if control.total else ""
        note = f"It passed {patched.passes} of {patched.total} rollouts{against}." + (finding or _FINDINGS[result])
        if result == "undecided":
            note = joined(" ", [note, *[each.need for each in self.rollouts.outcomes(self.arm(fix)) if each.need][:1]])
        rates = {"rate": running_rate(patched), "control_rate": running_rate(control) if control.total else None}
        return self._untried(result, note).model_copy(update={"patched": patched, "control": control, **rates})
