"""Trying fixes on one run: quick screens, the confirmation, and the check that a passing run still passes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

from langgraph_multiverse.advice import joined, way_out
from langgraph_multiverse.analysis.confirmation import shares
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, actions_of, acts, asked_for, counterpart, decisions
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.statistics import Passed, contrast, running_rate, tally
from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.records.analysis import Point, Tally
from langgraph_multiverse.records.interventions import Intervention, ToolMask
from langgraph_multiverse.records.repair import Result, Trial
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.repair.candidates.decisions import other_choices, pasted
from langgraph_multiverse.repair.changes import Fix, TextChange, changes
from langgraph_multiverse.repair.probe import DecisionProbe
from langgraph_multiverse.repair.rules import Rules, scope_of
from langgraph_multiverse.repair.sequential import LEAST_IMPROVEMENT, Confirmation, Screen, guard_result, guard_verdict
from langgraph_multiverse.sync_async import Work

Care = Literal["hasty", "fair", "strict"]
"""How sure a screen must be before it lets a fix through."""

FIRST_CONTROLS, MORE_CONTROLS = 4, 10
"""A fix that always passes needs the first number of controls anyway. The second tells a rate of 1/4 from 3/4."""
TRIES_TO_FOCUS = 2
"""Passing rollouts of a search that are examined for the decision that matters. Each costs a screen."""
IMPROVABLE = 0.4
"""Where redoing passes more often, a rate between that and a fix's would take hundreds of rollouts to show."""
CONTENDERS = 12
"""Candidates among which an improvement is sought. Halving them costs about two rollouts each."""
MEASURED = 14
"""Rollouts from which the rate of a candidate that only helps is taken, to about one part in four."""

_FINDINGS: dict[Result, str] = {
    "fixed": "",
    "improved": "",
    "weak": " That is too few.",
    "no_better": " That is no better than running it again.",
    "unsettled": " That is too close to call. Lower " + way_out("min_rate") + " if that rate will do.",
    "undecided": " The rest could not be judged.",
    "breaks_guard": " It breaks this run.",
}
_LIKENESSES = ((), ("tools",), ("actions",))
"""What a guard's rollout must have in common with the record, beside passing: nothing, its tools, or their calls."""


class FixEvaluator:
    """Measures fixes on one run, which either failed or is a guard. It remembers what it has measured.

    It gives two kinds of answer. A screen is cheap and claims nothing: it may look at one decision only, and counts
    rollouts that were drawn for other reasons. A confirmation is what the result rests on, so it draws the fix's
    rollouts anew, and all confirmations of a run share one error rate. A wrong screen can thus cost calls or miss a
    fix, but never makes a false one.
    """

    def __init__(self, rollouts: Rollouts, run: Run, min_rate: float, allow: Collection[str]) -> None:
        self.rollouts = rollouts
        self.run = run
        self.min_rate = min_rate
        self.step = rollouts.step
        self.probe: DecisionProbe | None = None
        self.donor: Run | None = None
        """The latest rollout that passed."""
        self.hope: float | None = None
        """The rate that screens ask for, once the search has lowered its aim from a fix to an improvement."""
        self.curve: Sequence[Point] = ()
        """What attribution saw of plain redoing. It sets how many passes a screen asks for."""
        self._rules = Rules(run, allow)
        self._shares = shares()
        self._tries_to_focus = 0
        self._changes: dict[Intervention, list[TextChange]] = {}
        self._arms: dict[Fix, Arm] = {}
        self._tests: dict[Fix, Confirmation] = {}

    @property
    def is_mostly_undecided(self) -> bool:
        """Whether most rollouts so far could not be judged, so that more of them would be wasted."""
        return self.rollouts.undecided > (self.rollouts.cost.rollouts + self.rollouts.reused) / 2

    @property
    def tools_used(self) -> set[str]:
        """The names of the tools and effects that the run called."""
        return {call.name for call in acts(self.run, ())}

    def changes(self, intervention: Intervention) -> list[TextChange]:
        """What an intervention does to the run's text. An `InterventionError` if it matches nothing."""
        if intervention not in self._changes:
            self._changes[intervention] = changes(self.rollouts.runner(self.run), intervention)
        return self._changes[intervention]

    def objection(self, fix: Fix) -> str | None:
        """Why the fix may not be tried, if it may not."""
        if self.step is not None and any(self.changes(each)[0].step > self.step for each in fix):
            return f"It changes nothing until after step {self.step}, where a rollout ends."
        return self._rules.objection([change for each in fix for change in self.changes(each)])

    def fitting(self, fix: Fix) -> Fix:
        """The part of a fix that finds something to change in this run."""
        found = []
        for intervention in fix:
            try:
                first = self.changes(intervention)[0].step
            except InterventionError:
                continue
            if self.step is None or first <= self.step:
                found.append(intervention)
        return tuple(found)

    def order(self, fix: Fix) -> tuple[bool, int, int]:
        """The one meaning of "smaller": agent scope first, then fewer interventions, then fewer characters."""
        return scope_of(fix) != "agent", len(fix), sum(self.changes(each)[0].size for each in fix)

    def arm(self, fix: Fix) -> Arm:
        """The rollouts by which a fix is judged: whole ones, unless the caller gave a step."""
        if fix not in self._arms:
            self._arms[fix] = self._new_arm(fix)
        return self._arms[fix]

    def _new_arm(self, fix: Fix) -> Arm:
        if self.step is None:
            # Without a fix, it is the arm that attribution begins with, and the control of a change to the prompt.
            first = None if fix else next((step.index for step in decisions(self.run)), None)
            return self.rollouts.arm(self.run, fix, first)
        return self.rollouts.decision_arm(self.run, fix, self.step)

    def control(self, arm: Arm) -> Arm:
        """The run with no fix, redone from the same point as the arm."""
        return self.rollouts.arm(self.run, at=arm.at) if self.step is None else self.arm(())

    def tally(self, fix: Fix) -> Tally:
        """Of its rollouts so far or, if it was only probed, of those."""
        counts = self.rollouts.tally(self.arm(fix))
        return self.probe.tally(fix) if self.probe and not counts.total else counts

    def all_seen(self, fix: Fix) -> Tally:
        """Its whole rollouts and its probes together."""
        return self.rollouts.tally(self.arm(fix)) + (self.probe.tally(fix) if self.probe else Tally())

    def sample(self, fix: Fix) -> Work[None]:
        """One more rollout, as cheap as can be had. The first few that pass may show which decision matters."""
        donor = self.donor
        yield from self._sampling(fix)[1](1)
        if self.donor is not donor and self._tries_to_focus < TRIES_TO_FOCUS:
            self._tries_to_focus, phase = self._tries_to_focus + 1, self.rollouts.phase
            yield from self.focus()
            self.rollouts.phase = phase

    def background(self, step: int = 0) -> float:
        """About how often the run passes when it is only redone from this step."""
        seen = (point.tally for point in self.curve if point.step >= step)
        counts = next(seen, self.rollouts.tally(self.arm(())))
        if self.probe and step <= self.probe.step.index:
            counts += self.probe.tally(())
        return (counts.passes + 1) / (counts.total + 3)

    def draw(self, arm: Arm, count: int) -> Work[None]:
        """Draw rollouts, and keep the last that passed as the `donor`."""
        for outcome in (yield from self.rollouts.draw([arm] * count)):
            self.donor = outcome.run if outcome.passed and outcome.run else self.donor

    def focus(self, culprit: Step | None = None) -> Work[None]:
        """Screen at one decision from now on, if the run is mended by deciding there as the `donor` did."""
        if self.probe or self.step is not None or self.donor is None or self.arm(()).price < 2:
            return
        choices = other_choices(self.run, self.donor)
        for own, other in sorted(choices, key=lambda pair: culprit is None or pair[0].index != culprit.index)[:1]:
            is_known = culprit is not None and own.index == culprit.index
            if (paste := pasted(own, other)) and (is_known or self._may_guess()):
                self.rollouts.phase = f"checking step {own.index}"
                if (yield from self.screen(paste, whole=True)):
                    self.probe = DecisionProbe(self.rollouts, self.run, own, other)
                    yield from self.sample_background()

    def _may_guess(self) -> bool:
        """Where redoing often passes, so does any paste before the fault. It must then be the only other choice."""
        assert self.donor
        others = [own for own, other in other_choices(self.run, self.donor) if asked_for(own) != asked_for(other)]
        return not self.rollouts.tally(self.arm(())).passes or len(others) <= 1

    def sample_background(self) -> Work[None]:
        """Redo the run a few times, and its one decision more often if that ever passes. These are controls too."""
        if self.probe is None:
            yield from self.draw(self.arm(()), FIRST_CONTROLS - self.rollouts.tally(self.arm(())).total)
        has_passed = self.rollouts.tally(self.arm(())).passes
        if self.probe:
            yield from self.probe.draw((), MORE_CONTROLS if has_passed else FIRST_CONTROLS)
            if self.background() > IMPROVABLE:  # The closer that luck comes to a fix, the better it must be known.
                yield from self.probe.draw((), MORE_CONTROLS)
        elif has_passed and self.step is not None:
            yield from self.draw(self.arm(()), MORE_CONTROLS)

    def screen(self, fix: Fix, care: Care = "fair", *, whole: bool = False) -> Work[bool]:
        """Whether the fix looks good. Rollouts of earlier screens count, so asking again is free."""
        return self._screen(self._screen_for(fix, care), *self._sampling(fix, whole=whole))

    def likeliest(self, fixes: Sequence[Fix], most: int) -> Work[list[Fix]]:
        """The few fixes that pass most often, found by halving: each round gives the better half more rollouts.

        There are none if plain redoing passes too often for an improvement to be shown.
        """
        counted, draw = self._sampling(())
        if counted().passes and self.background() <= IMPROVABLE:
            yield from draw(max(0, MEASURED - counted().total))
        left, goal = list(fixes) if self.background() <= IMPROVABLE else [], 2

        def rate(fix: Fix) -> float:
            counts = self._sampling(fix)[0]()
            return (counts.passes + 0.5) / (counts.total + 2)

        left = sorted(left, key=rate, reverse=True)[:CONTENDERS]
        while len(left) > most:
            for counted, draw in map(self._sampling, left):
                yield from draw(max(0, goal - counted().total))
            left, goal = sorted(left, key=rate, reverse=True)[: max(most, len(left) // 2)], 2 * goal
        return left

    @contextmanager
    def hoping_for(self, rate: float | None) -> Iterator[None]:
        """Within this, screens ask for no more than this rate, and a confirmation settles for an improvement."""
        self.hope = rate
        try:
            yield
        finally:
            self.hope = None

    def rate_if_it_helps(self, fix: Fix) -> Work[float | None]:
        """About how often the fix passes, or None if that seems no better than luck."""
        floor, (counted, draw) = self.background(self.arm(fix).step), self._sampling(fix)
        # Of many candidates, one looks good by luck. So the rollouts for which it was picked do not count.
        picked = counted()

        def fresh() -> Tally:
            now = counted()
            return Tally(passes=now.passes - picked.passes, fails=now.total - now.passes - picked.total + picked.passes)

        if floor > IMPROVABLE or not (yield from self._screen(Screen(floor, floor + 0.4, 2.0), fresh, draw)):
            return None
        yield from draw(max(0, MEASURED - fresh().total))
        rate = (fresh().passes + 1) / (fresh().total + 2)
        return rate if rate > floor + LEAST_IMPROVEMENT else None

    def _sampling(self, fix: Fix, *, whole: bool = False) -> tuple[Callable[[], Tally], Callable[[int], Work[None]]]:
        """How to count a fix's rollouts, and how to draw more. The probe cannot see a change after its step."""
        arm, probe = self.arm(fix), self.probe
        if probe and not whole and arm.step <= probe.step.index and not any(map(_is_pasted, fix)):
            return partial(probe.tally, fix), partial(self._probe, probe, fix)
        return partial(self.rollouts.tally, arm), partial(self.draw, arm)

    def _probe(self, probe: DecisionProbe, fix: Fix, count: int) -> Work[None]:
        yield from probe.draw(fix, count)
        self.donor = self.donor or probe.donor

    def _screen_for(self, fix: Fix, care: Care) -> Screen:
        luck, bar = 1.4 * self.background(self.arm(fix).step), 2.0 if care == "hasty" else 3.0
        if self.hope is not None:
            return Screen(min(max(luck, 0.5 * self.hope), 0.7 * self.hope), self.hope, bar + (care != "hasty"))
        return self._strict(bar) if care == "strict" else self._strict(bar, max(luck, 0.1))

    def _strict(self, bar: float, poor: float = 1.0) -> Screen:
        return Screen(min(poor, 0.87 * self.min_rate), 1 - (1 - self.min_rate) / 3, bar)

    def _screen(self, screen: Screen, counted: Callable[[], Tally], draw: Callable[[int], Work[None]]) -> Work[bool]:
        while (verdict := screen.verdict(counts := counted())) is None:
            yield from draw(min(screen.wanted(counts), self.rollouts.concurrency))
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
        """On rollouts drawn now: a fix is shipped to the agent as it is today. Asked again, the same test goes on."""
        arm = self.arm(fix)
        control = self.control(arm)
        if fix not in self._tests or self._tests[fix].is_lost:
            self._tests[fix] = Confirmation(self.min_rate, next(self._shares))
        test = self._tests[fix]
        luck = self.background(arm.step)
        while True:
            seems_to_help = sum(map(bool, test.patched)) / (len(test.patched) + 2) > luck + LEAST_IMPROVEMENT
            test.settles_for_less = self.hope is not None or (seems_to_help and scope_of(fix) == "agent")
            test.observe([], [each.passed for each in self.rollouts.new_outcomes(control)[len(test.control) :]])
            if result := test.result():
                break
            patched, unpatched = test.wanted(self.rollouts.concurrency)
            drawn = yield from self.rollouts.draw([arm] * patched + [control] * unpatched, reuse=False)
            test.observe([each.passed for each in drawn[:patched]], [])
        trial = self._trial(result, fix, tally(test.patched), tally(test.control))
        return trial.model_copy(update={"p_value": test.p_value})

    def on_whole_rollouts(self, fix: Fix) -> Work[tuple[Tally | None, bool]]:
        """For a fix of one decision: how whole rollouts go with it, if they can be had, and whether it spoils them."""
        if self.step is None:
            return None, False
        rollouts, screen = self.rollouts, self._screen_for(fix, "hasty") if self.hope else self._strict(2.0)

        def holds(arm: Arm) -> Work[bool]:
            return self._screen(screen, partial(rollouts.tally, arm), partial(self.draw, arm))

        if (yield from holds(arm := rollouts.arm(self.run, fix))):
            return rollouts.tally(arm), False
        if (counts := rollouts.tally(arm)).undecided >= counts.fails:
            return None, False
        # The verifier may be of this decision only, or the run may go wrong later too. The fix is then not to blame.
        own, passing = self.run.steps[self.step], rollouts.passing(self.arm(fix))
        paste = pasted(own, other) if passing and (other := counterpart(own, passing)) else ()
        return counts, bool(paste) and (yield from holds(rollouts.arm(self.run, paste)))

    def mends(self, fix: Fix, elsewhere: Trial) -> Work[Trial]:
        """Try a fix that was found on another run. Of one that only improved that, no more is asked here."""
        if not (fix := self.fitting(fix)):
            return self._untried("invalid", "The fix matches nothing in this run.")
        if objection := self.objection(fix):
            return self._untried("refused", objection)
        with self.hoping_for(elsewhere.rate.value if elsewhere.result == "improved" and elsewhere.rate else None):
            return (yield from self.confirm(fix)) if (yield from self.screen(fix)) else self.screened(fix)

    def survives(self, fix: Fix) -> Work[Trial]:
        """Whether this run, which passed, does as well with the fix as without, and does the same."""
        if scope_of(fix) == "run" or not (fix := self.fitting(fix)):
            return self._untried("fixed", "The fix changes nothing in this run.")
        arm = self.arm(fix)
        recorded = actions_of(self.run, arm)

        def seen(side: Arm, *alike: str) -> list[Passed]:
            outcomes = self.rollouts.outcomes(side)
            return [each.passed and all(getattr(each, name) == recorded[name] for name in alike) for each in outcomes]

        if (yield from self._screen(self._strict(3.0), lambda: tally(seen(arm, "actions")), partial(self.draw, arm))):
            return self._trial("fixed", fix, self.tally(fix), Tally())
        # What a guard does may vary by itself. The coarser comparisons then still tell.
        control = self.control(arm)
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
        rates["gain"] = contrast(patched, control) if control.total else None
        return self._untried(result, note).model_copy(update={"patched": patched, "control": control, **rates})


def _is_pasted(intervention: Intervention) -> bool:
    return bool(kind_of(intervention).edits & {"reply", "arguments"})
