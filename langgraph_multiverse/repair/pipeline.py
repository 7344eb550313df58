"""What becomes of one run's candidates: each is refused, or screened, shrunk, tried on the guards and confirmed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget
from langgraph_multiverse.analysis.stats.mask_search import Lead
from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.providers.tools import tool_name
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.records.interventions import ToolMask
from langgraph_multiverse.records.repair import SHIPPABLE, Attempt, Origin, Result, Scope, Trial
from langgraph_multiverse.repair.candidates.proposer import Proposer
from langgraph_multiverse.repair.changes import Fix
from langgraph_multiverse.repair.evaluator import Care, FixEvaluator
from langgraph_multiverse.repair.minimise import Shrinker
from langgraph_multiverse.repair.rules import scope_of
from langgraph_multiverse.sync_async import Work

HOPEFULS = 3
"""Candidates that are tried as improvements at a time. Each may take some dozens of rollouts."""
SURELY_MINIMAL = 0.2
"""The doubt about a lead's members under which it is called minimal."""


class RepairSettings(NamedTuple):
    """What the caller asked for."""

    candidates: Sequence[Fix]
    proposer: Proposer | None
    rounds: int
    scope: Scope | None
    allow: frozenset[str]


class ConfirmedFix(NamedTuple):
    """A fix that kept the guards passing and beat its control, with the evidence."""

    fix: Fix
    origin: Origin
    minimal: bool
    trial: Trial
    guards: tuple[Trial, ...]
    whole: Tally | None
    """For a fix that was confirmed on one decision."""

    @property
    def carries_over(self) -> bool:
        return scope_of(self.fix) == "agent"

    @property
    def rank(self) -> tuple[bool, bool]:
        """The lowest is best. To make the agent better is worth more than to paste the right answer into one run."""
        return not self.carries_over, self.trial.result != "fixed"


class CandidatePipeline:
    """Takes one run's candidates through every check. `found` is the best so far, and `attempts` lists them all."""

    def __init__(self, evaluator: FixEvaluator, guards: Sequence[FixEvaluator], settings: RepairSettings) -> None:
        self.found: ConfirmedFix | None = None
        self.attempts: list[Attempt] = []
        self._evaluator = evaluator
        self._guards = guards
        self._settings = settings
        self._rollouts = evaluator.rollouts
        self._tried: set[Fix] = set()
        self._judged: set[tuple[Fix, bool]] = set()
        """Each with whether it had to reach `min_rate`."""
        self._hoped: set[Fix] = set()

    @property
    def is_solved(self) -> bool:
        """Whether no candidate could be better than the fix in hand."""
        found = self.found
        return bool(found and found.trial.result == "fixed" and (self._settings.scope == "run" or found.carries_over))

    @property
    def wants_run_fix(self) -> bool:
        """Whether a fix for this run alone would still be of use."""
        is_held = self.found and (self.found.carries_over or self.found.trial.result == "fixed")
        return not is_held and self._settings.scope != "agent"

    def is_wanted(self, fix: Fix) -> bool:
        """Whether the candidate, if it held, could be better than the fix in hand."""
        return not self.is_solved and (self.wants_run_fix or scope_of(fix) == "agent")

    def may_remove(self, tool: str) -> bool:
        """An agent that can do nothing passes many a verifier. So guards must show that it still acts without this."""
        used = [guard.tools_used for guard in self._guards]
        return any(used) and not any(tool in each for each in used)

    def try_each(self, fixes: Iterable[Fix], origin: Origin) -> Work[None]:
        """Refuse the candidates that break a rule, and try the others, smallest first."""
        usable = []
        for fix in fixes:
            if not fix or fix in self._tried:
                continue
            self._tried.add(fix)
            try:
                objection = self._evaluator.objection(fix)
            except InterventionError as error:
                self.note(fix, origin, "invalid", error.advice)
                continue
            if self._settings.scope == "agent" and scope_of(fix) == "run" and origin != "decision":
                objection = objection or "It would mend this run only, and a fix for the agent is wanted."
            objection = objection or self._unproven_removal(fix)
            if objection:
                self.note(fix, origin, "refused", objection)
            else:
                usable.append(fix)
        for fix in sorted(usable, key=self._evaluator.order):
            if self.is_wanted(fix):
                yield from self.try_one(fix, origin)

    def _unproven_removal(self, fix: Fix) -> str | None:
        for mask in (each for each in fix if isinstance(each, ToolMask) and scope_of([each]) == "agent"):
            if not self.may_remove(name := tool_name(self._evaluator.changes(mask)[0].old)):
                return (
                    f"It takes away the tool {name!r}. That needs passing runs in "
                    + way_out("guard")
                    + " that call tools, and none that calls this one."
                )
        return None

    def try_one(self, fix: Fix, origin: Origin) -> Work[None]:
        with self._noting_a_stop(fix, origin):
            yield from self._validate(fix, origin)

    @contextmanager
    def _noting_a_stop(self, fix: Fix, origin: Origin) -> Iterator[None]:
        try:
            yield
        except OutOfBudget:
            self.note(fix, origin, "unsettled", "The repair stopped while this was being tried.")
            raise

    def try_lead(self, fix: Fix, lead: Lead) -> Work[Result | None]:
        """Masks that a search has found. If they seem only to help, no screen could shrink them better than it did."""
        evaluator, earlier = self._evaluator, len(self.attempts)
        with self._noting_a_stop(fix, "mask"):
            if scope_of(fix) == "run" or (lead.rate > evaluator.min_rate and (yield from evaluator.screen(fix))):
                yield from self._validate(fix, "mask")
            elif not (self.found and self.found.carries_over):
                with evaluator.hoping_for(lead.rate):
                    yield from self._judge(fix, "mask", is_minimal=lead.doubt < SURELY_MINIMAL)
        return self.attempts[-1].result if self.attempts[earlier:] else None

    def try_for_less(self) -> Work[None]:
        """Take the candidates that were too weak for a fix, the likeliest first, to see if one beats the control."""
        evaluator = self._evaluator
        weak = (each for each in self.attempts if each.result in ("weak", "unsettled") and each.origin != "mask")
        origins = {each.interventions: each.origin for each in weak if each.scope == "agent"}
        left = [fix for fix in origins if fix not in self._hoped]
        if (self.found and self.found.carries_over) or not (left and evaluator.donor):
            return
        self._rollouts.phase = "looking for an improvement"
        yield from evaluator.focus()
        self._hoped.update(left)
        for fix in (yield from evaluator.likeliest(left, HOPEFULS)):
            if self.is_solved or (self.found and self.found.carries_over):
                return
            self._rollouts.phase = "looking for an improvement"
            if rate := (yield from evaluator.rate_if_it_helps(fix)):
                with evaluator.hoping_for(rate):
                    yield from self.try_one(fix, origins[fix])

    def _validate(self, fix: Fix, origin: Origin) -> Work[None]:
        """Shrink on quick screens, so that only one fix need be confirmed. If it fails, shrink with more care."""
        evaluator = self._evaluator
        for careful, whole_text in ((False, False), (True, False), (True, True)):
            self._rollouts.phase = "screening a candidate"
            if not (yield from evaluator.screen(fix, "strict" if careful else "fair", whole=careful)):
                if not careful:
                    self.note(fix, origin, (trial := evaluator.screened(fix)).result, trial.note)
                return
            self._rollouts.phase = "minimising"
            shrinker = Shrinker(evaluator, fix, self._works_safely if careful else evaluator.screen)
            # An instruction is one sentence, whose condition matters on other tasks than this one.
            as_it_is = whole_text or origin == "instruction"
            yield from shrinker.drop_interventions() if as_it_is else shrinker.shrink_everything()
            is_new = (shrinker.fix, evaluator.hope is None) not in self._judged
            if is_new and (
                yield from self._judge(shrinker.fix, origin, is_minimal=shrinker.finished and not whole_text)
            ):
                return
            if shrinker.fix == fix or evaluator.hope:
                return

    def _works_safely(self, fix: Fix, care: Care) -> Work[bool]:
        if not (yield from self._evaluator.screen(fix, "strict", whole=True)):
            return False
        return all(trial.result == "fixed" for trial in (yield from self._guard(fix)))

    def _guard(self, fix: Fix) -> Work[list[Trial]]:
        """Up to the first guard that does not hold."""
        trials: list[Trial] = []
        for guard in self._guards:
            if not trials or trials[-1].result == "fixed":
                trials.append((yield from guard.survives(fix)))
        return trials

    def _judge(self, fix: Fix, origin: Origin, *, is_minimal: bool) -> Work[bool]:
        """The guards, the confirmation and whole rollouts. True if the fix stands them all."""
        self._judged.add((fix, self._evaluator.hope is None))
        if need := self._evaluator.missing_stub(fix):
            self.note(fix, origin, "undecided", need)
            return False
        self._rollouts.phase = "checking the guards"
        guards = yield from self._guard(fix)
        if guards and (last := guards[-1]).result != "fixed":
            self.note(fix, origin, last.result, f"On the guard {last.thread_id!r}: " + last.note)
            return False
        self._rollouts.phase = "confirming the fix"
        trial = yield from self._evaluator.confirm(fix)
        if trial.result not in SHIPPABLE:
            self.note(fix, origin, trial.result, trial.note)
            return False
        self._rollouts.phase = "trying whole rollouts"
        whole, spoils = yield from self._evaluator.on_whole_rollouts(fix)
        if whole and spoils:
            note = f"It mends the decision, but only {whole.passes} of {whole.total} whole rollouts passed with it."
            self.note(fix, origin, "weak", note)
            return False
        self.note(fix, origin, trial.result, trial.note)
        found = ConfirmedFix(fix, origin, is_minimal, trial, tuple(guards), whole)
        self.found = min(self.found or found, found, key=lambda each: (each.rank, self._evaluator.order(each.fix)))
        return True

    def note(self, fix: Fix, origin: Origin, result: Result, note: str) -> None:
        """Add to `attempts`."""
        counts = {} if result in ("invalid", "refused") else {"tally": self._evaluator.tally(fix)}
        scope = scope_of(fix)
        self.attempts.append(Attempt(origin=origin, interventions=fix, scope=scope, result=result, note=note, **counts))
