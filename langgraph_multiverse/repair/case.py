"""The search for one run's fix: isolate, inject, validate, minimise."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from langgraph_multiverse.analysis.attribution import attribute
from langgraph_multiverse.analysis.outcomes import Arm, decisions
from langgraph_multiverse.analysis.rollouts import OutOfBudget
from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.records.analysis import Attribution
from langgraph_multiverse.records.repair import Attempt, Origin, Result, Scope, Trial
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.repair import evidence
from langgraph_multiverse.repair.bench import Bench, Care
from langgraph_multiverse.repair.changes import Fix
from langgraph_multiverse.repair.decisions import borrowed
from langgraph_multiverse.repair.masks import Masks, MaskSearch, single_sentences, whole_inputs
from langgraph_multiverse.repair.minimise import Shrinker
from langgraph_multiverse.repair.proposer import Proposer, checked
from langgraph_multiverse.repair.rules import scope_of
from langgraph_multiverse.replay.engine import Stop
from langgraph_multiverse.twins import Work

PART = 0.3
"""The most of the remaining budget that attribution gets, and that masks get before the proposer's turn."""
DONORS, DRAWS_FOR_DONORS, DRAWS_FOR_LUCK = 3, 12, 30
FALSE_LEADS = 3
"""A search of masks ends after so many groups looked good and came to nothing; after one, with a fix in hand."""
QUICK, THOROUGH = (0.08, 24), (0.03, 100)
"""When a search of masks stops: the chance left that it missed the causes, and the most groups."""


class Brief(NamedTuple):
    """What the caller asked for."""

    candidates: Sequence[Fix]
    proposer: Proposer | None
    rounds: int
    scope: Scope | None
    allow: frozenset[str]


class Found(NamedTuple):
    fix: Fix
    origin: Origin
    minimal: bool
    trial: Trial
    guards: tuple[Trial, ...]


class Case:
    def __init__(self, bench: Bench, guards: Sequence[Bench], brief: Brief) -> None:
        self.bench = bench
        self.found: Found | None = None
        self.attribution: Attribution | None = None
        self.attempts: list[Attempt] = []
        self.searches: list[MaskSearch] = []
        self.needs: list[str] = []
        self._guards = guards
        self._brief = brief
        self._rollouts = bench.rollouts
        self._tried: set[Fix] = set()
        self._judged: set[Fix] = set()

    def solve(self) -> Work[None]:
        """Cheapest first. A fix for this run alone is held while the search goes on for one that carries over."""
        stages = (self._try_given, self._isolate, self._try_decisions, self._try_masks, self._ask, self._try_harder)
        for stage in stages:
            if not self._is_solved:
                yield from stage()

    @property
    def _is_solved(self) -> bool:
        return self.found is not None and (self._brief.scope == "run" or scope_of(self.found.fix) == "agent")

    @property
    def _wants_run_fix(self) -> bool:
        return self.found is None and self._brief.scope != "agent"

    def _try_given(self) -> Work[None]:
        yield from self._try_each(self._brief.candidates, "candidate")

    def _isolate(self) -> Work[None]:
        """A sure culprit is worth less than a fix, so most of the budget is held back."""
        with self._rollouts.sparing(PART):
            self.attribution = yield from attribute(self._rollouts, self.bench.run, search_inputs=False)
        self.bench.curve = self.attribution.curve

    def _try_decisions(self) -> Work[None]:
        run, rollouts, found = self.bench.run, self._rollouts, self.attribution
        steps = [found.culprit] if found and found.culprit else decisions(run)
        arms = [arm for step in steps if rollouts.tally(arm := rollouts.arm(run, at=step.index)).passes]
        if found and found.passing:
            yield from self._borrow(found.passing, same_task=True)
        elif arms and self._wants_run_fix:
            yield from self._borrow((yield from rollouts.keep_passing(arms[-1], "redone")), same_task=True)
        for guard in self._guards:
            yield from self._borrow(guard.run, same_task=False)
        # One rollout may have passed in spite of its decision.
        if arms and any(attempt.origin == "decision" for attempt in self.attempts):
            yield from self._redo(arms[-1], DRAWS_FOR_DONORS)

    def _redo(self, arm: Arm, draws: int) -> Work[None]:
        self._rollouts.phase, donors = "looking for a passing rollout", 0
        for _ in range(draws):
            if self._wants_run_fix and donors < DONORS:
                [outcome] = yield from self._rollouts.draw([arm])
                if outcome.passed:
                    donors += 1
                    donor = outcome.run or (yield from self._rollouts.keep_passing(arm, "redone"))
                    yield from self._borrow(donor, same_task=True)

    def _borrow(self, donor: Run | None, *, same_task: bool) -> Work[None]:
        if donor is not None:
            options = {"same_task": same_task, "with_answer": "answer" in self._brief.allow}
            yield from self._try_each(borrowed(self.bench.run, donor, **options), "decision")

    def _try_masks(self) -> Work[None]:
        held, masks = self.found, whole_inputs(self.bench)
        doubt, most = QUICK
        if self._brief.proposer:
            # On a long run, these few groups could take the whole budget before the proposer is asked.
            price = self._rollouts.arm(self.bench.run).price
            most = min(most, int(self._rollouts.meter.calls_left * PART) // max(price, 1))
        yield from self._search(self._new_search(masks), doubt, most)
        if self.found is not held and not self._is_solved:
            yield from self._search(self._new_search(masks), *QUICK)

    def _try_harder(self) -> Work[None]:
        if self._rollouts.undecided > (self._rollouts.cost.rollouts + self._rollouts.reused) / 2:
            return
        sentences = self._new_search(single_sentences(self.bench))
        yield from self._search(sentences, *QUICK)
        # A pass too rare for attribution to count on still shows the way, if redoing varies at all.
        for step in decisions(run := self.bench.run)[:1]:
            seen = self._rollouts.outcomes(arm := self._rollouts.arm(run, at=step.index))
            borrowed_any = any(attempt.origin == "decision" for attempt in self.attempts)
            if any(each.departed < len(run.steps) for each in seen) and not borrowed_any:
                yield from self._redo(arm, DRAWS_FOR_LUCK)
        for search in self.searches if self.found is None else ():
            yield from self._search(search, *THOROUGH)

    def _new_search(self, masks: Masks) -> MaskSearch:
        wanted = {mask: needed for mask, needed in masks.items() if self._is_wanted((mask,))}
        self.searches.append(MaskSearch(self.bench, wanted))
        return self.searches[-1]

    def _search(self, search: MaskSearch, doubt: float, most: int) -> Work[None]:
        # Where plain redoing passes that often, no mask can be told from luck at a fair price.
        if self.bench.background() >= self.bench.min_rate:
            return
        held = self.found
        for _ in range(FALSE_LEADS if held is None else 1):
            self._rollouts.phase = f"masking groups of {len(search.masks)} inputs"
            if (
                self._is_solved
                or self.found is not held
                or not (fix := (yield from search.next_promising(doubt, most)))
            ):
                return
            yield from self._try(fix, "mask")

    def _ask(self) -> Work[None]:
        proposer, held = self._brief.proposer, self.found
        for _ in range(self._brief.rounds):
            if proposer is None or self.found is not held:
                return
            self._rollouts.phase = "asking the proposer"
            fixes = []
            for answer in (yield from self._answers(proposer)):
                try:
                    fixes.append(checked(answer, self.bench.run))
                except InterventionError as error:
                    self._note((), "proposer", "invalid", f"{answer!r:.300} is not usable. {error}")
            yield from self._try_each(fixes, "proposer")

    def _answers(self, proposer: Proposer) -> Work[list[Any]]:
        try:
            return (yield from proposer.ask(evidence.gather(self.bench.run, self.attribution, self.attempts)))
        except Stop as stop:
            raise OutOfBudget(f"{stop} Run the repair again with a larger budget=: it continues from here.") from None
        except InterventionError as error:
            self._note((), "proposer", "invalid", str(error))
        except Exception as error:
            problem = f"The proposer raised {type(error).__name__}: {error!s:.300}"
            if not proposer.is_model:
                raise UsageError(f"{problem}. It gets one Evidence, and returns interventions.") from error
            self.needs.append(problem)
        return []

    def _is_wanted(self, fix: Fix) -> bool:
        return not self._is_solved and (self._wants_run_fix or scope_of(fix) == "agent")

    def _try_each(self, fixes: Iterable[Fix], origin: Origin) -> Work[None]:
        usable = []
        for fix in fixes:
            if not fix or fix in self._tried:
                continue
            self._tried.add(fix)
            try:
                objection = self.bench.objection(fix)
            except InterventionError as error:
                self._note(fix, origin, "invalid", str(error))
                continue
            if self._brief.scope == "agent" and scope_of(fix) == "run" and origin != "decision":
                objection = objection or "It would mend this run only, and a fix for the agent is wanted."
            if objection:
                self._note(fix, origin, "refused", objection)
            else:
                usable.append(fix)
        for fix in sorted(usable, key=self.bench.order):
            if self._is_wanted(fix):
                yield from self._try(fix, origin)

    def _try(self, fix: Fix, origin: Origin) -> Work[None]:
        try:
            yield from self._validate(fix, origin)
        except OutOfBudget:
            self._note(fix, origin, "unsettled", "The repair stopped while this was being tried.")
            raise

    def _validate(self, fix: Fix, origin: Origin) -> Work[None]:
        """Shrink on quick screens, so that only one fix need be confirmed. If it fails, shrink with more care."""
        bench = self.bench
        for careful, whole_text in ((False, False), (True, False), (True, True)):
            self._rollouts.phase = "screening a candidate"
            if not (yield from bench.screen(fix, "strict" if careful else "fair")):
                if not careful:
                    self._note(fix, origin, (trial := bench.screened(fix)).result, trial.note)
                return
            self._rollouts.phase = "minimising"
            shrinker = Shrinker(bench, fix, self._works_safely if careful else bench.screen)
            yield from shrinker.drop_interventions() if whole_text else shrinker.shrink_everything()
            if shrinker.fix not in self._judged and (yield from self._judge(shrinker, origin, whole_text)):
                return
            if shrinker.fix == fix:
                return

    def _works_safely(self, fix: Fix, care: Care) -> Work[bool]:
        if not (yield from self.bench.screen(fix, "strict")):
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
        if need := self.bench.missing_stub(fix):
            self._note(fix, origin, "undecided", need)
            return False
        self._rollouts.phase = "checking the guards"
        guards = yield from self._guard(fix)
        if guards and (last := guards[-1]).result != "fixed":
            self._note(fix, origin, last.result, f"On the guard {last.thread_id!r}: {last.note}")
            return False
        self._rollouts.phase = "confirming the fix"
        trial = yield from self.bench.confirm(fix)
        self._note(fix, origin, trial.result, trial.note)
        if trial.result == "fixed":
            self.found = Found(fix, origin, shrinker.finished and not whole_text, trial, tuple(guards))
        return trial.result == "fixed"

    def _note(self, fix: Fix, origin: Origin, result: Result, note: str) -> None:
        counts = {} if result in ("invalid", "refused") else {"tally": self.bench.tally(fix)}
        scope = scope_of(fix)
        self.attempts.append(Attempt(origin=origin, interventions=fix, scope=scope, result=result, note=note, **counts))
