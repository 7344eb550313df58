"""The search for one run's fix: where candidates come from, and in which order."""

from collections.abc import Sequence
from typing import Any

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.attribution import attribute
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, decisions
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget
from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.records.analysis import Attribution
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.repair.candidates import evidence
from langgraph_multiverse.repair.candidates.decisions import borrowed, last_action
from langgraph_multiverse.repair.candidates.instructions import instructions
from langgraph_multiverse.repair.candidates.masks import Masks, single_sentences, whole_inputs
from langgraph_multiverse.repair.candidates.proposer import Proposer, checked
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.repair.mask_trials import Effort, MaskTrials
from langgraph_multiverse.repair.pipeline import CandidatePipeline, RepairSettings
from langgraph_multiverse.repair.probe import DecisionProbe
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work

PART = 0.3
"""The most of the remaining budget that attribution gets, and that masks get before the proposer's turn."""
AMPLE = 200
"""Rollouts' worth of budget that the search for a fix of the agent seldom uses up."""
SELDOM = 0.15
"""Where plain redoing passes less often, a pasted answer is of little use."""
DONORS, DRAWS_FOR_DONORS, DRAWS_FOR_LUCK = 3, 12, 30
FEW_DECISIONS = 3
"""A proposer can read so many by itself. For a longer run, attribution first tells it where to look."""
SURELY = 0.9
"""A lead that was expected to pass more often, and did not, was wrong and not unlucky."""
FALSE_LEADS = 3
"""A search of masks ends after so many groups looked good and came to nothing; after one, with a fix in hand."""
BRIEF, USUAL, THOROUGH = Effort(0.3, 16), Effort(0.12, 80), Effort(0.04, 160)
USUAL_ON_WHOLE, THOROUGH_ON_WHOLE = Effort(0.12, 30), Effort(0.08, 60)
"""Where a group cannot be screened on one decision, and so costs a whole rollout."""


class RunSearch:
    """Finds candidate fixes for one failed run, cheapest first, and hands them to its pipeline."""

    def __init__(self, evaluator: FixEvaluator, guards: Sequence[FixEvaluator], settings: RepairSettings) -> None:
        self.evaluator = evaluator
        self.attribution: Attribution | None = None
        self.searches: list[MaskTrials] = []
        self.needs: list[str] = []
        self.pipeline = CandidatePipeline(evaluator, guards, settings)
        self._guards = guards
        self._settings = settings
        self._rollouts = evaluator.rollouts

    def solve(self) -> Work[None]:
        """Cheapest first. A fix for this run alone comes late, unless the budget might not last until then."""
        is_short = self._rollouts.meter.lacking(AMPLE * self.evaluator.arm(()).price)
        early = [self._try_decisions] if self._settings.scope == "run" or is_short else []
        for_the_agent = (
            self._try_masks,
            self._try_instructions,
            self._ask,
            self.pipeline.try_for_less,
            self._try_sentences,
        )
        last = (self._try_decisions, self._try_harder, self._try_instructions, self.pipeline.try_for_less)
        for stage in (self._try_given, self._look, *early, *for_the_agent, *last):
            if not self.pipeline.is_solved:
                yield from stage()

    def _try_given(self) -> Work[None]:
        yield from self.pipeline.try_each(self._settings.candidates, "candidate")

    def _look(self) -> Work[None]:
        """A few plain redos. If one passes it may show the decision that matters, and attribution otherwise will."""
        evaluator = self.evaluator
        self._rollouts.phase = "redoing the run"
        yield from evaluator.sample_background()
        if self._rollouts.tally(evaluator.arm(())).passes:
            yield from evaluator.focus()
            yield from self._isolate()

    def _isolate(self) -> Work[None]:
        """A sure culprit is worth less than a fix, so most of the budget is held back."""
        evaluator = self.evaluator
        if self.attribution or self._culprit:
            return
        with self._rollouts.sparing(PART):
            self.attribution = found = yield from attribute(self._rollouts, evaluator.run, search_inputs=False)
        evaluator.curve, evaluator.donor = found.curve, found.passing or evaluator.donor
        yield from evaluator.focus(found.culprit)

    @property
    def _culprit(self) -> Step | None:
        evaluator = self.evaluator
        if evaluator.step is not None:
            return evaluator.run.steps[evaluator.step]
        if self.attribution and self.attribution.culprit:
            return self.attribution.culprit
        return evaluator.probe.step if evaluator.probe else None

    def _redone_from(self, step: Step) -> Arm:
        evaluator = self.evaluator
        return self._rollouts.arm(evaluator.run, at=step.index) if evaluator.step is None else evaluator.arm(())

    def _try_decisions(self) -> Work[None]:
        if not self.pipeline.wants_run_fix:
            return
        yield from self._isolate()
        rollouts, found = self._rollouts, self.attribution
        steps = [self._culprit] if self._culprit else decisions(self.evaluator.run)
        arms = [arm for arm in (self.evaluator.arm(()), *map(self._redone_from, steps)) if rollouts.tally(arm).passes]
        if donor := (found and found.passing) or (arms and rollouts.passing(arms[-1])):
            yield from self._borrow(donor, same_task=True)
        elif arms:
            yield from self._borrow((yield from rollouts.keep_passing(arms[-1], "redone")), same_task=True)
        for guard in self._guards:
            yield from self._borrow(guard.run, same_task=False)
        # One rollout may have passed in spite of its decision.
        if arms and any(attempt.origin == "decision" for attempt in self.pipeline.attempts):
            yield from self._redo(arms[-1], DRAWS_FOR_DONORS)

    def _redo(self, arm: Arm, draws: int) -> Work[None]:
        self._rollouts.phase, donors = "looking for a passing rollout", 0
        for _ in range(draws):
            if self.pipeline.wants_run_fix and donors < DONORS:
                [outcome] = yield from self._rollouts.draw([arm])
                if outcome.passed:
                    donors += 1
                    donor = outcome.run or (yield from self._rollouts.keep_passing(arm, "redone"))
                    yield from self._borrow(donor, same_task=True)

    def _borrow(self, donor: Run | None, *, same_task: bool) -> Work[None]:
        if donor is not None:
            # A rollout of one decision ends in a model call that is no final answer.
            with_answer = "answer" in self._settings.allow or self.evaluator.step is not None
            options = {"same_task": same_task, "with_answer": with_answer}
            fixes = borrowed(self.evaluator.run, donor, **options)
            yield from self.pipeline.try_each((fix for fix in fixes if self.evaluator.fitting(fix) == fix), "decision")

    def _try_masks(self) -> Work[None]:
        held, masks = self.pipeline.found, whole_inputs(self.evaluator, self.pipeline.may_remove)
        if self._has_agent_fix:  # One of the caller's candidates helps. Only masks that plainly do better are wanted.
            yield from self._search(self._new_search(masks), BRIEF)
        elif not (yield from self._try_masks_at_the_last_action(masks)):
            yield from self._search(self._new_search(masks), self._usual_effort())
        if self.pipeline.found is not held and not self._has_agent_fix:
            yield from self._try_masks_before(masks)
            yield from self._search(self._new_search(masks), BRIEF)

    def _usual_effort(self) -> Effort:
        evaluator = self.evaluator
        price = 1 if evaluator.probe else max(evaluator.arm(()).price, 1)
        # On a long run, a few groups could take the whole budget before any other candidate is tried.
        affordable = int(self._rollouts.meter.calls_left * PART) // price
        effort = USUAL if price == 1 else USUAL_ON_WHOLE
        return effort._replace(rollouts=min(effort.rollouts, max(affordable, 1)))

    def _try_masks_at_the_last_action(self, masks: Masks) -> Work[bool]:
        """With no culprit known, guess the last decision that acted, where a group costs one call. True if rightly."""
        evaluator, held = self.evaluator, self.pipeline.found
        # If whole rollouts cannot be judged, no fix could be confirmed, and they show that soonest.
        if self._culprit or evaluator.arm(()).price < 2 or self._is_mostly_undecided:
            return False
        step = last_action(evaluator.run, evaluator.arm(()).policy.pure_tools)
        evaluator.probe = probe = DecisionProbe(self._rollouts, evaluator.run, step)
        yield from self._search(self._new_search(masks), self._usual_effort())
        if self.pipeline.found is held and not probe.matters:
            evaluator.probe = None
            self.searches.pop()  # Its groups say nothing about whole rollouts.
        return evaluator.probe is not None

    def _try_masks_before(self, masks: Masks) -> Work[None]:
        """A result that misled the run may come from a call that the agent should not have made."""
        evaluator, found, probe = self.evaluator, self.pipeline.found, self.evaluator.probe
        first = evaluator.arm(found.fix).step if found else 0
        if probe and (earlier := [step for step in decisions(evaluator.run) if step.index < first]):
            evaluator.probe = DecisionProbe(self._rollouts, evaluator.run, earlier[-1])
            try:
                yield from self._search(self._new_search(masks), BRIEF)
            finally:
                evaluator.probe = probe

    def _try_instructions(self) -> Work[None]:
        if donor := self.evaluator.donor:
            yield from self.pipeline.try_each(instructions(self.evaluator.run, donor), "instruction")

    @property
    def _has_agent_fix(self) -> bool:
        return bool(self.pipeline.found and self.pipeline.found.carries_over) or self.pipeline.is_solved

    @property
    def _is_mostly_undecided(self) -> bool:
        return self._rollouts.undecided > (self._rollouts.cost.rollouts + self._rollouts.reused) / 2

    def _try_sentences(self) -> Work[None]:
        if not (self._is_mostly_undecided or self._has_agent_fix):
            is_last_hope = self.pipeline.found is None and self.evaluator.background() < SELDOM
            effort = self._usual_effort() if is_last_hope else BRIEF
            yield from self._search(self._new_search(single_sentences(self.evaluator)), effort)

    def _try_harder(self) -> Work[None]:
        if self._is_mostly_undecided:
            return
        is_pasted = self.pipeline.found and self.pipeline.found.origin == "decision"
        # Where redoing seldom passes, a pasted answer is little help, and a weak model hides a mask that would be.
        if self.pipeline.found is None or (is_pasted and self.evaluator.background() < SELDOM):
            for search in self.searches:
                yield from self._search(search, THOROUGH if self.evaluator.probe else THOROUGH_ON_WHOLE)
        # A pass too rare for attribution to count on still shows the way, if redoing varies at all.
        for step in decisions(run := self.evaluator.run)[:1]:
            seen = self._rollouts.outcomes(arm := self._redone_from(step))
            borrowed_any = any(attempt.origin == "decision" for attempt in self.pipeline.attempts)
            if any(each.departed <= (arm.until or len(run.steps) - 1) for each in seen) and not borrowed_any:
                yield from self._redo(arm, DRAWS_FOR_LUCK)

    def _new_search(self, masks: Masks) -> MaskTrials:
        wanted = {mask: needed for mask, needed in masks.items() if self.pipeline.is_wanted((mask,))}
        self.searches.append(MaskTrials(self.evaluator, wanted))
        return self.searches[-1]

    def _search(self, search: MaskTrials, effort: Effort) -> Work[None]:
        held = self.pipeline.found
        for _ in range(1 if held else FALSE_LEADS):
            # Where plain redoing passes that often, no mask can be told from luck at a fair price.
            if self.pipeline.is_solved or self.evaluator.background() >= self.evaluator.min_rate:
                return
            self._rollouts.phase = f"masking groups of {len(search.masks)} inputs"
            if self.pipeline.found is not held or not (found := (yield from search.next_lead(effort))):
                return
            fix, lead = found
            if (yield from self.pipeline.try_lead(fix, lead)) == "weak" and lead.rate < SURELY:
                search.reconsider(lead)

    def _ask(self) -> Work[None]:
        proposer, held = self._settings.proposer, self.pipeline.found
        for _ in range(self._settings.rounds):
            if proposer is None or self.pipeline.found is not held:
                return
            if len(decisions(self.evaluator.run)) > FEW_DECISIONS:
                yield from self._isolate()
            self._rollouts.phase = "asking the proposer"
            fixes = []
            for answer in (yield from self._answers(proposer)):
                try:
                    fixes.append(checked(answer, self.evaluator.run))
                except InterventionError as error:
                    self.pipeline.note((), "proposer", "invalid", f"{answer!r:.300} is not usable. " + error.advice)
            yield from self.pipeline.try_each(fixes, "proposer")

    def _answers(self, proposer: Proposer) -> Work[list[Any]]:
        try:
            known = evidence.gather(self.evaluator.run, self._culprit, self.evaluator.donor, self.pipeline.attempts)
            return (yield from proposer.ask(known))
        except Stop as stop:
            again = "Run the repair again with a larger " + way_out("budget") + ": it continues from here."
            raise OutOfBudget(Advice(f"{stop} ", again, code="out_of_budget")) from None
        except InterventionError as error:
            self.pipeline.note((), "proposer", "invalid", error.advice)
        except Exception as error:
            problem = f"The proposer raised {type(error).__name__}: {error!s:.300}"
            if not proposer.is_model:
                raise UsageError(f"{problem}. It gets one Evidence, and returns interventions.") from error
            self.needs.append(problem)
        return []
