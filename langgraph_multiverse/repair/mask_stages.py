"""The stages of a repair that take inputs away: which masks are searched, at which decision, and for how long."""

from langgraph_multiverse.analysis.rollouts.outcomes import decisions
from langgraph_multiverse.repair.candidates.decisions import last_action
from langgraph_multiverse.repair.candidates.masks import Masks, single_sentences, whole_inputs
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.repair.mask_trials import Effort, MaskTrials
from langgraph_multiverse.repair.pipeline import CandidatePipeline
from langgraph_multiverse.repair.probe import DecisionProbe
from langgraph_multiverse.sync_async import Work

PART = 0.3
"""The most of the remaining budget that one stage gets, while it is not known to lead anywhere."""
SELDOM = 0.15
"""Where plain redoing passes less often, a pasted answer is of little use."""
SURELY = 0.9
"""A lead that was expected to pass more often, and did not, was wrong and not unlucky."""
FALSE_LEADS = 3
"""A search of masks ends after so many groups looked good and came to nothing; after one, with a fix in hand."""
BRIEF, USUAL, THOROUGH = Effort(0.3, 16), Effort(0.12, 80), Effort(0.04, 160)
USUAL_ON_WHOLE, THOROUGH_ON_WHOLE = Effort(0.12, 30), Effort(0.08, 60)
"""Where a group cannot be screened on one decision, and so costs a whole rollout."""


class MaskStages:
    """Starts searches of one run's masks, and hands their leads to the pipeline."""

    def __init__(self, evaluator: FixEvaluator, pipeline: CandidatePipeline) -> None:
        self.searches: list[MaskTrials] = []
        self._evaluator = evaluator
        self._pipeline = pipeline
        self._rollouts = evaluator.rollouts

    def try_whole_inputs(self, *, is_culprit_known: bool) -> Work[None]:
        """If that mends only this run, go on to look for the cause behind it."""
        held, masks = self._pipeline.found, whole_inputs(self._evaluator, self._pipeline.may_remove)
        if self._has_agent_fix:  # One of the caller's candidates helps. Only masks that plainly do better are wanted.
            yield from self._search(self._new_search(masks), BRIEF)
        elif is_culprit_known or not (yield from self._try_at_the_last_action(masks)):
            yield from self._search(self._new_search(masks), self._usual_effort())
        if self._pipeline.found is not held and not self._has_agent_fix:
            yield from self._try_before(masks)
            yield from self._search(self._new_search(masks), BRIEF)

    def try_sentences(self) -> Work[None]:
        """For an input that the agent needs, and that holds one wrong sentence."""
        if not (self._evaluator.is_mostly_undecided or self._has_agent_fix):
            is_last_hope = self._pipeline.found is None and self._evaluator.background() < SELDOM
            effort = self._usual_effort() if is_last_hope else BRIEF
            yield from self._search(self._new_search(single_sentences(self._evaluator)), effort)

    def try_harder(self) -> Work[None]:
        """Go on with every search so far, if there is still no useful fix."""
        is_pasted = self._pipeline.found and self._pipeline.found.origin == "decision"
        # Where redoing seldom passes, a pasted answer is little help, and a weak model hides a mask that would be.
        if self._pipeline.found is None or (is_pasted and self._evaluator.background() < SELDOM):
            for search in self.searches:
                yield from self._search(search, THOROUGH if self._evaluator.probe else THOROUGH_ON_WHOLE)

    @property
    def _has_agent_fix(self) -> bool:
        return bool(self._pipeline.found and self._pipeline.found.carries_over) or self._pipeline.is_solved

    def _usual_effort(self) -> Effort:
        evaluator = self._evaluator
        price = 1 if evaluator.probe else max(evaluator.arm(()).price, 1)
        # On a long run, a few groups could take the whole budget before any other candidate is tried.
        affordable = int(self._rollouts.meter.calls_left * PART) // price
        effort = USUAL if price == 1 else USUAL_ON_WHOLE
        return effort._replace(rollouts=min(effort.rollouts, max(affordable, 1)))

    def _try_at_the_last_action(self, masks: Masks) -> Work[bool]:
        """With no culprit known, guess the last decision that acted, where a group costs one call. True if rightly."""
        evaluator, held = self._evaluator, self._pipeline.found
        # If whole rollouts cannot be judged, no fix could be confirmed, and they show that soonest.
        if evaluator.arm(()).price < 2 or self._evaluator.is_mostly_undecided:
            return False
        step = last_action(evaluator.run, evaluator.arm(()).policy.pure_tools)
        evaluator.probe = probe = DecisionProbe(self._rollouts, evaluator.run, step)
        yield from self._search(self._new_search(masks), self._usual_effort())
        if self._pipeline.found is held and not probe.matters:
            evaluator.probe = None
            self.searches.pop()  # Its groups say nothing about whole rollouts.
        return evaluator.probe is not None

    def _try_before(self, masks: Masks) -> Work[None]:
        """A result that misled the run may come from a call that the agent should not have made."""
        evaluator, found, probe = self._evaluator, self._pipeline.found, self._evaluator.probe
        first = evaluator.arm(found.fix).step if found else 0
        if probe and (earlier := [step for step in decisions(evaluator.run) if step.index < first]):
            evaluator.probe = DecisionProbe(self._rollouts, evaluator.run, earlier[-1])
            try:
                yield from self._search(self._new_search(masks), BRIEF)
            finally:
                evaluator.probe = probe

    def _new_search(self, masks: Masks) -> MaskTrials:
        wanted = {mask: needed for mask, needed in masks.items() if self._pipeline.is_wanted((mask,))}
        self.searches.append(MaskTrials(self._evaluator, wanted))
        return self.searches[-1]

    def _search(self, search: MaskTrials, effort: Effort) -> Work[None]:
        held = self._pipeline.found
        for _ in range(1 if held else FALSE_LEADS):
            # Where plain redoing passes that often, no mask can be told from luck at a fair price.
            if self._pipeline.is_solved or self._evaluator.background() >= self._evaluator.min_rate:
                return
            self._rollouts.phase = f"masking groups of {len(search.masks)} inputs"
            if self._pipeline.found is not held or not (found := (yield from search.next_lead(effort))):
                return
            fix, lead = found
            if (yield from self._pipeline.try_lead(fix, lead)) == "weak" and lead.rate < SURELY:
                search.reconsider(lead)
