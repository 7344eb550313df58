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
from langgraph_multiverse.repair.candidates.decisions import borrowed
from langgraph_multiverse.repair.candidates.instructions import instructions
from langgraph_multiverse.repair.candidates.proposer import Proposer, checked
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.repair.mask_stages import PART, MaskStages
from langgraph_multiverse.repair.pipeline import CandidatePipeline, RepairSettings
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work

AMPLE = 200
"""Rollouts' worth of budget that the search for a fix of the agent seldom uses up."""
DONORS, DRAWS_FOR_DONORS, DRAWS_FOR_LUCK = 3, 12, 30
"""A donor is a passing run whose decisions are tried in the failed one. So many are used, of so many redos; the last
number is for a run of which no redo has passed yet."""
FEW_DECISIONS = 3
"""A proposer can read so many by itself. For a longer run, attribution first tells it where to look."""


class RunSearch:
    """Finds candidate fixes for one failed run, cheapest first, and hands them to its pipeline.

    `solve` lists the stages. Each draws on one source of candidates, and does nothing if the fix in hand is as good as
    any that it could find. They share what they learn through the evaluator: how often plain redoing passes, which
    decision matters, and a rollout that passed.
    """

    def __init__(self, evaluator: FixEvaluator, guards: Sequence[FixEvaluator], settings: RepairSettings) -> None:
        self.evaluator = evaluator
        self.attribution: Attribution | None = None
        self.needs: list[str] = []
        self.pipeline = CandidatePipeline(evaluator, guards, settings)
        self.masks = MaskStages(evaluator, self.pipeline)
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
            self.masks.try_sentences,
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
        """Find the culprit by attribution. A sure one is worth less than a fix, so most of the budget is held back."""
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
        """Paste in what a passing rollout or a guard decided. That mends this run only."""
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
        """Draw plain redos, and try the decisions of those that pass."""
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
        return self.masks.try_whole_inputs(is_culprit_known=self._culprit is not None)

    def _try_instructions(self) -> Work[None]:
        if donor := self.evaluator.donor:
            yield from self.pipeline.try_each(instructions(self.evaluator.run, donor), "instruction")

    def _try_harder(self) -> Work[None]:
        """The last resort: longer searches of masks, and more plain redos."""
        if self.evaluator.is_mostly_undecided:
            return
        yield from self.masks.try_harder()
        # A pass too rare for attribution to count on still shows the way, if redoing varies at all.
        for step in decisions(run := self.evaluator.run)[:1]:
            seen = self._rollouts.outcomes(arm := self._redone_from(step))
            borrowed_any = any(attempt.origin == "decision" for attempt in self.pipeline.attempts)
            if any(each.departed <= (arm.until or len(run.steps) - 1) for each in seen) and not borrowed_any:
                yield from self._redo(arm, DRAWS_FOR_LUCK)

    def _ask(self) -> Work[None]:
        """Ask the proposer, round after round, until one of its candidates is confirmed."""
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
