"""The one engine behind every analysis: rollouts drawn concurrently, stored and paid from one budget."""

import random
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, Unpack

from langgraph_multiverse.advice import advice_of
from langgraph_multiverse.analysis.options import Options, checked, default_calls, refuse_unknown
from langgraph_multiverse.analysis.rollouts.analysed_run import AnalysedRun
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.cache import RolloutCache
from langgraph_multiverse.analysis.rollouts.credibility import Credibility, undecided
from langgraph_multiverse.analysis.rollouts.outcomes import CUT_SHORT, Arm, Outcome
from langgraph_multiverse.analysis.rollouts.pool import TaskPool
from langgraph_multiverse.analysis.rollouts.prompt_caches import SHORTEST_CACHED, Opener, OpeningMeter, together
from langgraph_multiverse.analysis.rollouts.prospects import Prospects
from langgraph_multiverse.analysis.rollouts.rebasing import rebased, require_same_numbers, saying_what_differs
from langgraph_multiverse.analysis.rollouts.scoring import roll
from langgraph_multiverse.analysis.rollouts.workers import WorkerLost, Workers
from langgraph_multiverse.analysis.stats.statistics import tally
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.errors import MultiverseError, NotFoundError
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.importing.rebase import OUTDATED
from langgraph_multiverse.records.advised import with_advice
from langgraph_multiverse.records.analysis import Analysis, Budget, Progress, Tally
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Cost, Run, Step
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import RolloutRunner, new_runner
from langgraph_multiverse.replay.sandbox import SetUpError
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work, blocking

A = TypeVar("A", bound=Analysis)
T = TypeVar("T")

ACCIDENTS_IN_A_ROW = 8
TRIES_FOR_A_PASS = 12
AS_ASKED = ("experiment", "validate")
"""The tasks that draw the rollouts which their caller named, however those end."""


class OutOfBudget(MultiverseError):
    """No more rollouts can be drawn: the budget is spent, or the provider or verifier keeps failing."""


class _StartOver(Exception):
    """The stored rollouts will not do, so the analysis begins again without them."""

    def __init__(self, *, outdated: bool) -> None:
        self.outdated = outdated
        """Whether new rollouts contradict the stored ones."""


class Rollouts:
    """The rollouts of one analysis: `check` a run, name an `arm` of it, and `draw` outcomes within the budget."""

    def __init__(
        self,
        engine: Engine,
        verifier: VerifierLike,
        *,
        task: str,
        answer: Callable[[Any], Any] | None = None,
        step: Step | int | None = None,
        **options: Unpack[Options],
    ) -> None:
        """`answer` picks from a final state what `Outcome.answer` hashes; by default the last model response.

        With `step`, each run is judged as it stood after that step.
        """
        self.engine = engine
        self.step = step.index if isinstance(step, Step) else step
        self.task = self.phase = task
        self.guess: int | None = None
        """The step that an attribution suspects most so far."""
        self.options = settings = checked(options)
        self.concurrency = settings.concurrency
        self.meter = BudgetMeter.for_given(settings.budget)
        self.rng = random.Random(settings.seed or 0)
        self._verifier = Verifier(verifier, settings.reference_outputs, settings.threshold, assistant=engine.assistant)
        self._answer = answer
        self._workers = settings.executor and Workers(settings.executor, engine, self.meter, self.concurrency)
        self._analysed: dict[Run, tuple[AnalysedRun, Outcome]] = {}
        self._caches: dict[str, RolloutCache] = {}
        self._outcomes: dict[Arm, list[Outcome]] = defaultdict(list)
        self._began = time.time()
        self._passing: dict[Arm, Run] = {}
        self._credibility = Credibility(self._verifier.role)
        self._needs: Counter[str] = Counter()
        self._prospects = Prospects()
        self._openers: dict[Arm, Opener] = defaultdict(Opener)
        self._model_calls = self._rolled = self._accidents = self.reused = self.undecided = 0

    @property
    def budget(self) -> Budget:
        return self.meter.budget

    @property
    def cost(self) -> Cost:
        return self.meter.cost.model_copy(update={"rollouts": self._rolled})

    @property
    def doubt(self) -> str | None:
        """Why none of its evidence can be believed."""
        return self._credibility.doubt

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(need for need, _ in self._needs.most_common(5))

    def findings(self) -> dict[str, Any]:
        """The fields that all analyses share, but for `thread_id` and `summary`."""
        stale = {name for drawn in self._outcomes.values() for outcome in drawn for name in outcome.stale_tools}
        counts = {"cost": self.cost, "reused": self.reused, "undecided": self.undecided}
        return {"id": uuid.uuid4().hex[:12], "needs": self.needs, "stale_tools": tuple(sorted(stale)), **counts}

    def conduct(self, analysis: Callable[[], Work[T]]) -> Work[T]:
        """Every draw belongs in such an analysis. It starts over if the stored rollouts will not do."""
        try:
            return (yield from analysis())
        except _StartOver as reason:
            for cache in self._caches.values():
                yield from blocking(cache.start_over, outdated=reason.outdated)
        self._outcomes.clear()
        self._needs.clear()
        self._prospects = Prospects()
        self.reused = self.undecided = 0
        return (yield from analysis())

    def require_new(self) -> None:
        """Before saying that nothing helps. Such a search gives each arm a rollout or two, too few to check."""
        if self.reused:
            raise _StartOver(outdated=False)

    def check(self, run: Run, reference_outputs: Any = None) -> Work[Outcome]:
        """Make sure that the run replays, and judge it. This comes before any arm of that run."""
        if run not in self._analysed:
            options, thread_id = self.options, run.thread_id
            runner = yield from new_runner(self.engine, run, policy=options.policy)
            analysed = AnalysedRun(run, runner, self._verifier.given(reference_outputs), options, self._answer)
            if thread_id not in self._caches:
                self._caches[thread_id] = yield from blocking(
                    RolloutCache, self.engine.store, thread_id, reuse=options.reuse
                )
            self.meter.expect_calls_of(run)
            self._model_calls += sum(call.kind == "model" for call in run.calls)
            self.allow(default_calls(self._model_calls))
            self._analysed[run] = analysed, (yield from analysed.check(self.meter, self.step))
            outcome = self._analysed[run][1]
            if self.step is None:
                self._credibility.note_verdict(run, run, None, outcome)
            if outcome.passed is False:
                self._credibility.note_failure(run, runner.served_nodes)
        return self._analysed[run][1]

    def on_todays_code(self, run: Run, reference_outputs: Any = None) -> Work[Run]:
        """The run to analyse, checked: this one if it replays, and else its rebase."""
        try:
            yield from self.check(run, reference_outputs)
        except OUTDATED as error:
            self._model_calls -= sum(call.kind == "model" for call in run.calls)
            run = yield from rebased(self.engine, run, self.options.policy, error)
            yield from self.check(run, reference_outputs)
        return run

    def check_failure(self, run: Run, reference_outputs: Any = None) -> Work[Outcome]:
        """`check`, for a run that is said to have failed. A judge that passes it has not seen what went wrong."""
        outcome = yield from self.check(run, reference_outputs)
        if not (outcome.passed and self._verifier.is_judge):
            return outcome
        need = f"The judge passes run {run.thread_id!r}. If it did go wrong, say more exactly how."
        return Outcome(need=need)

    def check_usable(self, run: Run, reference_outputs: Any = None) -> Work[None]:
        """`check`, for a run that may have ended in any way. If its judge or sandbox fails, no rollout is drawn."""
        outcome = yield from self.check(run, reference_outputs)
        if run.status in ("completed", "failed") or self.step is not None:
            self._credibility.distrust(outcome.need)

    def check_success(self, run: Run, reference_outputs: Any = None) -> Work[Outcome]:
        """`check`, for a run that is said to have passed."""
        yield from self.check_usable(run, reference_outputs)
        outcome = self._analysed[run][1]
        if outcome.passed is False and self._verifier.is_judge:
            need = f"The judge fails the guard {run.thread_id!r}. Word its sentence so that it fits every run."
            self._credibility.distrust(need)
        return outcome

    def allow(self, calls: int) -> None:
        """Raise the budget to so many calls, unless the caller gave a number."""
        if self.options.budget.calls is None:
            self.meter.budget = self.budget.model_copy(update={"calls": max(calls, self.budget.calls or 0)})

    @contextmanager
    def sparing(self, share: float) -> Iterator[None]:
        """Spend at most this share of what is left. Rollouts that it cuts short do not stop those after it."""
        whole, self.meter.budget = self.budget, self.meter.part(share)
        try:
            yield
        finally:
            self.meter.budget, self._accidents = whole, 0

    def runner(self, run: Run) -> RolloutRunner:
        return self._analysed[run][0].runner

    def arm(
        self,
        run: Run,
        interventions: Iterable[Intervention | Mapping[str, Any]] = (),
        at: int | Call | None = None,
        policy: ReplayPolicy | None = None,
    ) -> Arm:
        return self._analysed[run][0].arm(interventions, at, policy)

    def decision_arm(
        self,
        run: Run,
        interventions: Iterable[Intervention],
        step: int,
        policy: ReplayPolicy | None = None,
        *,
        from_first_match: bool = False,
    ) -> Arm:
        """An arm whose rollouts redo one step and end. They start at that step, if the interventions allow."""
        return self._analysed[run][0].decision_arm(interventions, step, policy, from_first_match=from_first_match)

    def ending_at(self, arm: Arm, step: int) -> Arm:
        """The same arm, with rollouts that end after this step."""
        return self._analysed[arm.run][0].ending_at(arm, step)

    def new_outcomes(self, arm: Arm) -> list[Outcome]:
        """Those of `outcomes` that no earlier analysis drew, in the order in which they were asked for."""
        return [outcome for outcome in self._outcomes[arm] if outcome.started >= self._began]

    def passing(self, arm: Arm) -> Run | None:
        """A rollout of the arm that passed and is still in memory."""
        return self._passing.get(arm)

    def outcomes(self, arm: Arm) -> list[Outcome]:
        """What this engine has drawn of the arm so far, without the runs."""
        return list(self._outcomes[arm])

    def tally(self, arm: Arm) -> Tally:
        return tally(outcome.passed for outcome in self._outcomes[arm])

    def draw(self, arms: Sequence[Arm], *, reuse: bool = True) -> Work[list[Outcome]]:
        """One more rollout of each arm listed. Stored ones are taken as far as their cache allows."""
        drawn: dict[int, Outcome] = {}
        try:
            while wanted := self._take_stored(arms, drawn, reuse=reuse):
                try:
                    yield from self._roll_out(arms, deque(together(wanted, arms) if self._is_cached else wanted), drawn)
                except OutOfBudget:
                    self._take_stored(arms, drawn, reuse=reuse)
                    raise
        finally:
            for slot in sorted(drawn):
                self._outcomes[arms[slot]].append(drawn[slot].model_copy(update={"run": None}))
        return [drawn[slot] for slot in range(len(arms))]

    def keep_passing(self, arm: Arm, name: str) -> Work[Run | None]:
        """One passing rollout of the arm, as a thread of its own. None if the budget cannot pay for one."""
        kept = yield from self.kept(arm, "passing")
        if kept is not None and not self._verifier.wants_world and (yield from self._judge(arm, kept)).passed:
            return kept
        for _ in range(TRIES_FOR_A_PASS):
            if arm in self._passing or self.meter.lacking(arm.price):
                break
            self._rolled += 1
            yield from self._roll(arm, here=True)
        if arm not in self._passing:
            return None
        return (yield from self.keep(arm, "passing", self._passing[arm], name=name))

    def keep(self, arm: Arm, role: str, rolled: Run, **where: Any) -> Work[Run | None]:
        """Store a rollout as a thread of its own, for `kept` to find under the same arm and role."""
        if (kept := (yield from self.runner(arm.run).keep(rolled, **where))) is None:
            return None
        self._cache(arm).keep(f"{arm.key} {role}", kept.thread_id)
        yield from blocking(self._cache(arm).save, self.meter.models)
        return kept

    def kept(self, arm: Arm, role: str) -> Work[Run | None]:
        if thread_id := self._cache(arm).kept(f"{arm.key} {role}"):
            with suppress(NotFoundError):
                return (yield from blocking(self.engine.history.run, thread_id))
        return None

    def conclude(self, result: A) -> A:
        """Every result comes through here, to say what a model gave of its evidence or to lose an unsound verdict."""
        if self.step is not None:
            result = result.model_copy(update={"step": self.step})
        outcomes = [outcome for drawn in self._outcomes.values() for outcome in drawn]
        return saying_what_differs(self._credibility.conclude(result, outcomes), self._analysed)

    def publish(self, kind: str, result: A) -> Work[A]:
        """Conclude a result and store it, so that the console can show it again."""
        judged = next((run.root_hash for run in self._analysed if run.thread_id == result.thread_id), None)
        result = self.conclude(result).model_copy(update={"root_hash": judged})
        data = with_advice(result)
        yield from blocking(self.engine.store.put_document, kind, result.id, result.thread_id, data)
        return result

    @property
    def _is_cached(self) -> bool:
        """Whether calls are long enough for a provider to cache their prompts."""
        return self.meter.largest["tokens"] >= SHORTEST_CACHED

    def _cache(self, arm: Arm) -> RolloutCache:
        return self._caches[arm.run.thread_id]

    def _take_stored(self, arms: Sequence[Arm], drawn: dict[int, Outcome], *, reuse: bool) -> list[int]:
        """Returns the slots to roll out next: those that no stored outcome could fill, and one of each other arm."""
        if any(self._cache(arm).is_outdated(arm.key, self.meter.models) for arm in set(arms)):
            raise _StartOver(outdated=True)
        empty: dict[Arm, list[int]] = defaultdict(list)
        for slot, arm in enumerate(arms):
            if slot in drawn:
                continue
            if reuse and (taken := self._cache(arm).take(arm.key)):
                drawn[slot] = taken[0]
                self.reused += taken[1]
                self._note(taken[0])
            else:
                empty[arm].append(slot)
        left = {arm: self._cache(arm).left(arm.key) if reuse else 0 for arm in empty}
        return sorted(slot for arm, slots in empty.items() for slot in slots[: max(1, len(slots) - left[arm])])

    def _roll_out(self, arms: Sequence[Arm], waiting: deque[int], drawn: dict[int, Outcome]) -> Work[None]:
        pool: TaskPool[int, Outcome] = TaskPool(self.concurrency)
        caches = {self._cache(arms[slot]) for slot in waiting}
        try:
            while waiting or pool.running:
                while waiting and len(pool.running) < self.concurrency:
                    # A rollout that cannot finish would be paid for and tell nothing.
                    promised = sum(arms[slot].price for slot in (waiting[0], *pool.running))
                    if obstacle := self._obstacle(promised):
                        if pool.running:
                            break
                        self._needs[obstacle] += 1
                        raise OutOfBudget(obstacle)
                    yield from pool.start(waiting[0], self._roll(arms[waiting[0]]))
                    waiting.popleft()
                for slot, outcome in (yield from pool.finished()):
                    drawn[slot] = outcome
                    self._rolled += 1
                    self._cache(arms[slot]).add(arms[slot].key, outcome)
                    self._note(outcome)
                for cache in caches:
                    if cache.due:
                        yield from blocking(cache.save, self.meter.models)
        except BaseException:
            self.meter.halted.set()
            raise
        finally:
            try:
                for cache in caches:
                    yield from blocking(cache.save, self.meter.models)
                for cache in () if self._credibility.is_worth_storing else self._caches.values():
                    yield from blocking(cache.retract)
            finally:
                yield from pool.close()
                self.meter.halted.clear()

    def _obstacle(self, calls: int) -> str | None:
        if self.doubt:
            return self.doubt
        if limit := self.meter.lacking(calls):
            return self.meter.exhausted(limit)
        if self._accidents >= ACCIDENTS_IN_A_ROW:
            return f"The analysis stopped after {ACCIDENTS_IN_A_ROW} rollouts in a row could not be judged."
        return None if self.task in AS_ASKED or self.step is not None else self._prospects.lack(self.meter.calls)

    def _note(self, outcome: Outcome) -> None:
        self._prospects.note(outcome)
        self._accidents = self._accidents + 1 if outcome.accident else 0
        if outcome.need:
            limit = self._obstacle(1) if advice_of(outcome.need).code == "out_of_budget" else None
            self._needs[limit or outcome.need] += 1
            self.undecided += 1
        if report := self.options.progress:
            counts = {"reused": self.reused, "undecided": self.undecided}
            report(
                Progress(
                    task=self.task, phase=self.phase, cost=self.cost, budget=self.budget, guess=self.guess, **counts
                )
            )

    def _roll(self, arm: Arm, *, here: bool = False) -> Work[Outcome]:
        analysed, trace, started = self._analysed[arm.run][0], self.options.trace, time.time()
        scorer = analysed.scorer(arm)
        early = scorer if scorer.verifier.wants_world and arm.is_judged else None
        opener = self._openers[arm] if self._is_cached else None
        try:
            if self._workers and not here:
                # A worker's calls are out of sight, so there the whole of the first rollout goes ahead.
                work = self._workers.roll(analysed.runner, arm, early, trace)
                work = opener.open(work) if opener else work
            else:
                meter = OpeningMeter(self.meter, opener) if opener else self.meter
                work = roll(analysed.runner, early, meter, trace=trace, **arm.options)
            rolled, outcome, receipts = yield from work
        except (WorkerLost, SetUpError) as error:
            return Outcome(need=str(error), accident=True, started=started, departed=arm.step)
        except Stop:
            return CUT_SHORT.model_copy(update={"started": started, "departed": arm.step})
        outcome = (
            outcome or undecided(rolled) or ((yield from self._judge(arm, rolled)) if arm.is_judged else Outcome())
        )
        self._credibility.note_responses(receipts)
        self._credibility.note_verdict(arm.run, rolled, arm.reference_outputs, outcome)
        if outcome.passed and rolled.tree is not None:
            self._passing.setdefault(arm, rolled)
        return analysed.described(outcome, arm, rolled, started)

    def _judge(self, arm: Arm, rolled: Run) -> Work[Outcome]:
        scorer = self._analysed[arm.run][0].scorer(arm)
        try:
            return (yield from self.meter.in_time(scorer.outcome(rolled, None, self.meter)))
        except Stop:
            return CUT_SHORT


def analyse(
    engine: Engine,
    analysis: Callable[..., Work[T]],
    run: RunLike,
    verifier: VerifierLike,
    options: Mapping[str, Any],
    known: Iterable[str],
) -> Work[T]:
    """Carry out `analysis(rollouts, run, **own options)`, with the options that all analyses take in `rollouts`."""
    refuse_unknown(options, known)
    shared = {name: value for name, value in options.items() if name in {*Options.__optional_keys__, "answer"}}
    # An analysis may start over, and an iterator would then be empty.
    own = {name: list(v) if isinstance(v, Iterator) else v for name, v in options.items() if name not in shared}
    rollouts = Rollouts(engine, verifier, task=analysis.__name__, **shared)
    recorded = yield from blocking(engine.history.run, run)
    # An analysis refuses bad options before it checks the run, since a judge is paid for that.
    with suppress(*OUTDATED):
        return (yield from rollouts.conduct(partial(analysis, rollouts, recorded, **own)))
    current = yield from rollouts.on_todays_code(recorded)
    if own.get("forced"):
        require_same_numbers(recorded, current, "forced")
    return (yield from rollouts.conduct(partial(analysis, rollouts, current, **own)))
