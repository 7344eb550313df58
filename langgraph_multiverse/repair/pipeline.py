"""What becomes of one run's candidates: each is refused, or screened, shrunk, tried on the guards and confirmed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget
from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.providers.tools import tool_name
from langgraph_multiverse.records.interventions import ToolMask
from langgraph_multiverse.records.repair import Attempt, Origin, Result, Scope, Trial
from langgraph_multiverse.repair.candidates.proposer import Proposer
from langgraph_multiverse.repair.changes import Fix
from langgraph_multiverse.repair.evaluator import Care, FixEvaluator
from langgraph_multiverse.repair.minimise import Shrinker
from langgraph_multiverse.repair.rules import scope_of
from langgraph_multiverse.sync_async import Work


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
        self._judged: set[Fix] = set()

    @property
    def is_solved(self) -> bool:
        return self.found is not None and (self._settings.scope == "run" or scope_of(self.found.fix) == "agent")

    @property
    def wants_run_fix(self) -> bool:
        return self.found is None and self._settings.scope != "agent"

    def is_wanted(self, fix: Fix) -> bool:
        return not self.is_solved and (self.wants_run_fix or scope_of(fix) == "agent")

    def may_remove(self, tool: str) -> bool:
        """An agent that can do nothing passes many a verifier. So guards must show that it still acts without this."""
        used = [guard.tools_used for guard in self._guards]
        return any(used) and not any(tool in each for each in used)

    def try_each(self, fixes: Iterable[Fix], origin: Origin) -> Work[None]:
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
        try:
            yield from self._validate(fix, origin)
        except OutOfBudget:
            self.note(fix, origin, "unsettled", "The repair stopped while this was being tried.")
            raise

    def _validate(self, fix: Fix, origin: Origin) -> Work[None]:
        """Shrink on quick screens, so that only one fix need be confirmed. If it fails, shrink with more care."""
        evaluator = self._evaluator
        for careful, whole_text in ((False, False), (True, False), (True, True)):
            self._rollouts.phase = "screening a candidate"
            if not (yield from evaluator.screen(fix, "strict" if careful else "fair")):
                if not careful:
                    self.note(fix, origin, (trial := evaluator.screened(fix)).result, trial.note)
                return
            self._rollouts.phase = "minimising"
            shrinker = Shrinker(evaluator, fix, self._works_safely if careful else evaluator.screen)
            yield from shrinker.drop_interventions() if whole_text else shrinker.shrink_everything()
            if shrinker.fix not in self._judged and (yield from self._judge(shrinker, origin, whole_text)):
                return
            if shrinker.fix == fix:
                return

    def _works_safely(self, fix: Fix, care: Care) -> Work[bool]:
        if not (yield from self._evaluator.screen(fix, "strict")):
            return False
        return all(trial.result == "fixed" for trial in (yield from self._guard(fix)))

    def _guard(self, fix: Fix) -> Work[list[Trial]]:
        """Up to the first guard that does not hold."""
        trials: list[Trial] = []
        for guard in self._guards:
            if not trials or trials[-1].result == "fixed":
                trials.append((yield from guard.survives(fix)))
        return trials

    def _judge(self, shrinker: Shrinker, origin: Origin, whole_text: bool) -> Work[bool]:
        self._judged.add(fix := shrinker.fix)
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
        self.note(fix, origin, trial.result, trial.note)
        if trial.result == "fixed":
            self.found = ConfirmedFix(fix, origin, shrinker.finished and not whole_text, trial, tuple(guards))
        return trial.result == "fixed"

    def note(self, fix: Fix, origin: Origin, result: Result, note: str) -> None:
        counts = {} if result in ("invalid", "refused") else {"tally": self._evaluator.tally(fix)}
        scope = scope_of(fix)
        self.attempts.append(Attempt(origin=origin, interventions=fix, scope=scope, result=result, note=note, **counts))
