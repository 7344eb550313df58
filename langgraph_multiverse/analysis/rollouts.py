"""The one engine behind every analysis: rollouts drawn concurrently, judged, stored and paid from one budget."""

import random
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, Unpack

from langgraph_multiverse.analysis.crew import Crew
from langgraph_multiverse.analysis.fingerprint import fingerprint
from langgraph_multiverse.analysis.meter import Meter
from langgraph_multiverse.analysis.options import Options, checked, default_calls, longest_rollout
from langgraph_multiverse.analysis.outcomes import Arm, Ledger, Outcome, decisions, undecided
from langgraph_multiverse.analysis.statistics import tally
from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.analysis.workers import WorkerLost, Workers
from langgraph_multiverse.errors import MultiverseError, NotFoundError, UsageError
from langgraph_multiverse.hashing import digest, link
from langgraph_multiverse.records.analysis import Analysis, Budget, Progress, Tally
from langgraph_multiverse.records.in_process import is_in_process
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, parse_intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Cost, Run, Step
from langgraph_multiverse.replay.engine import Engine, Stage
from langgraph_multiverse.twins import Work, blocking

__all__ = ["Arm", "OutOfBudget", "Outcome", "Rollouts"]

A = TypeVar("A", bound=Analysis)

ACCIDENTS_IN_A_ROW = 8
TRIES_FOR_A_PASS = 12


class OutOfBudget(MultiverseError):
    """No more rollouts can be drawn: the budget is spent, or the provider or verifier keeps failing."""


class _Base(NamedTuple):
    stage: Stage
    verifier: Verifier
    ledger: Ledger
    key: str
    decisions: list[Step]
    outcome: Outcome


class Rollouts:
    OutOfBudget = OutOfBudget

    def __init__(
        self,
        engine: Engine,
        verifier: Callable[..., Any],
        *,
        task: str,
        answer: Callable[[Any], Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """`answer` picks from a final state what `Outcome.answer` hashes; by default the last model response."""
        self.engine = engine
        self.task = self.phase = task
        self.options = settings = checked(options)
        self.concurrency = settings.concurrency
        self.verifier = Verifier(verifier, settings.reference_outputs, settings.threshold)
        self.meter = Meter(settings.budget)
        self.rng = random.Random(settings.seed or 0)
        self.reused = 0
        self._answer = answer
        self._workers = settings.executor and Workers(settings.executor, engine, self.meter, self.concurrency)
        self._bases: dict[Run, _Base] = {}
        self._outcomes: dict[Arm, list[Outcome]] = defaultdict(list)
        self._taken: Counter[Arm] = Counter()
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        self._passing: dict[Arm, Run] = {}
        self._needs: Counter[str] = Counter()
        self._rolled = self._accidents = self.undecided = 0

    @property
    def budget(self) -> Budget:
        return self.meter.budget

    @property
    def cost(self) -> Cost:
        meter = self.meter
        return Cost(model_calls=meter.calls, tokens=meter.tokens, rollouts=self._rolled, seconds=meter.seconds)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(need for need, _ in self._needs.most_common(5))

    def findings(self) -> dict[str, Any]:
        """The fields that all analyses share, but for `thread_id` and `summary`."""
        stale = {name for drawn in self._outcomes.values() for outcome in drawn for name in outcome.stale_tools}
        counts = {"cost": self.cost, "reused": self.reused, "undecided": self.undecided}
        return {"id": uuid.uuid4().hex[:12], "needs": self.needs, "stale_tools": tuple(sorted(stale)), **counts}

    def check(self, run: Run, reference_outputs: Any = None) -> Work[Outcome]:
        """Make sure that the run replays, and judge it. This comes before any arm of that run."""
        if run in self._bases:
            return self._bases[run].outcome
        options, verifier = self.options, self.verifier.given(reference_outputs)
        judge = fingerprint(verifier.function, verifier.reference_outputs, verifier.threshold, self._answer)
        stage = yield from self.engine.stage(run, policy=options.policy)
        try:
            outcome = yield from self._judge(run, verifier, run_is_base=True)
        except MultiverseError:
            raise
        except Exception as error:
            raise UsageError(
                f"The verifier raised {type(error).__name__} on run {run.thread_id!r} itself: {error}. "
                "It gets the graph's final state; see that it can judge this one."
            ) from error
        ledger = yield from blocking(Ledger, self.engine.store, run.thread_id, reuse=options.reuse)
        agent = fingerprint(self.engine.graph, mutable=False), self._fingerprint(self.engine.context)
        key = link(run.root_hash, judge, *agent, str(options.seed))
        self._bases[run] = _Base(stage, verifier, ledger, key, decisions(run), outcome)
        calls = [call for base in self._bases for call in base.calls if call.kind == "model"]
        self.meter.largest_call = max(self.meter.largest_call, *(call.tokens for call in calls), 0)
        if options.budget.calls is None:
            self.meter.budget = options.budget.model_copy(update={"calls": default_calls(len(calls))})
        return outcome

    def stage(self, run: Run) -> Stage:
        return self._bases[run].stage

    def arm(
        self,
        run: Run,
        interventions: Iterable[Intervention | Mapping[str, Any]] = (),
        at: int | Call | None = None,
        policy: ReplayPolicy | None = None,
    ) -> Arm:
        base, parsed = self._bases[run], tuple(map(parse_intervention, interventions))
        first = base.stage.fork_point(parsed) if parsed else 0
        at = first if at is None else at
        # An arm that only replays is no sample of anything, whatever the policy says of models.
        whole = self.engine.policy.overridden_by(self.options.policy).overridden_by(policy)
        # A mask can send an agent round in circles, and one such rollout must not take the whole budget.
        if (limit := whole.max_model_calls) is None:
            limit = longest_rollout(sum(len(step.calls) for step in base.decisions))
        whole = whole.model_copy(update={"models": "resample", "max_model_calls": limit})
        step = at.step if isinstance(at, Call) else at
        forced = {each.target.call for each in parsed if isinstance(each, ModelResponseSubstitution)}
        later = (call for decision in base.decisions if decision.index >= step for call in decision.calls)
        price = sum(call.kind == "model" and call.id not in forced for call in later)
        objects = [*whole.stubs.values(), whole.simulator, whole.human, *(each.value for each in parsed)]
        code = [self._fingerprint(each) for each in objects if is_in_process(each)]
        stated = [[str(each) for each in parsed], whole.model_dump(mode="json"), getattr(at, "id", at)]
        return Arm(link(base.key, run.thread_id, repr(stated), *code), run, parsed, at, whole, price)

    def outcomes(self, arm: Arm) -> list[Outcome]:
        """What this engine has drawn of the arm so far, without the runs."""
        return list(self._outcomes[arm])

    def tally(self, arm: Arm) -> Tally:
        return tally(outcome.passed for outcome in self._outcomes[arm])

    def draw(self, arms: Sequence[Arm]) -> Work[list[Outcome]]:
        """One more rollout of each arm listed. Those that earlier analyses stored are taken first."""
        drawn: dict[int, Outcome] = {}
        waiting: deque[tuple[int, int]] = deque()
        for slot, arm in enumerate(arms):
            position = self._taken[arm]
            self._taken[arm] += 1
            if stored := self._bases[arm.run].ledger.get(arm.key, position):
                drawn[slot] = stored
                self.reused += 1
                self._note(stored)
            else:
                waiting.append((slot, position))
        try:
            if waiting:
                yield from self._roll_out(arms, waiting, drawn)
        finally:
            for slot in sorted(drawn):
                self._outcomes[arms[slot]].append(drawn[slot].model_copy(update={"run": None}))
        return [drawn[slot] for slot in range(len(arms))]

    def keep_passing(self, arm: Arm, name: str) -> Work[Run | None]:
        """One passing rollout of the arm, as a thread of its own. None if the budget cannot pay for one."""
        base = self._bases[arm.run]
        if thread_id := base.ledger.kept(arm.key):
            try:
                return (yield from blocking(self.engine.run, thread_id))
            except NotFoundError:
                pass
        for _ in range(TRIES_FOR_A_PASS):
            if arm in self._passing or self.meter.lacking(arm.price):
                break
            self._rolled += 1
            yield from self._roll(arm, here=True)
        if arm not in self._passing:
            return None
        kept: Run = yield from base.stage.keep(self._passing[arm], name=name)
        base.ledger.keep(arm.key, kept.thread_id)
        yield from blocking(base.ledger.save)
        return kept

    def publish(self, kind: str, result: A) -> Work[A]:
        """Store a result, so that the console can show it again."""
        judged = next((run.root_hash for run in self._bases if run.thread_id == result.thread_id), None)
        result = result.model_copy(update={"root_hash": judged})
        data = result.model_dump(mode="json")
        yield from blocking(self.engine.store.put_document, kind, result.id, result.thread_id, data)
        return result

    def _roll_out(self, arms: Sequence[Arm], waiting: deque[tuple[int, int]], drawn: dict[int, Outcome]) -> Work[None]:
        crew: Crew[tuple[int, int], Outcome] = Crew(self.concurrency)
        ledgers = {self._bases[arm.run].ledger for arm in arms}
        try:
            while waiting or crew.running:
                while waiting and len(crew.running) < self.concurrency:
                    # A rollout that cannot finish would be paid for and tell nothing.
                    promised = sum(arms[slot].price for slot, _ in (waiting[0], *crew.running))
                    if obstacle := self._obstacle(promised):
                        if crew.running:
                            break
                        self._needs[obstacle] += 1
                        raise OutOfBudget(obstacle)
                    yield from crew.start(waiting[0], self._roll(arms[waiting[0][0]]))
                    waiting.popleft()
                for (slot, position), outcome in (yield from crew.finished()):
                    drawn[slot] = outcome
                    self._rolled += 1
                    self._bases[arms[slot].run].ledger.add(arms[slot].key, position, outcome)
                    self._note(outcome)
                for ledger in ledgers:
                    if ledger.due:
                        yield from blocking(ledger.save)
        except BaseException:
            self.meter.halted = bool(crew.running)
            raise
        finally:
            for ledger in ledgers:
                yield from blocking(ledger.save)
            yield from crew.dismiss()
            self.meter.halted = False

    def _fingerprint(self, value: Any) -> str:
        # Taken once, or a stub that logs its calls would make a new arm each time.
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprint(value)
        return self._fingerprints[id(value)][1]

    def _obstacle(self, calls: int) -> str | None:
        if self._accidents >= ACCIDENTS_IN_A_ROW:
            return f"The analysis stopped after {ACCIDENTS_IN_A_ROW} rollouts in a row could not be judged."
        if limit := self.meter.lacking(calls):
            return (
                f"The budget of {getattr(self.budget, limit):,} {limit} ran out. Run the analysis again, with a "
                "larger budget= if you like: it continues where it stopped."
            )
        return None

    def _note(self, outcome: Outcome) -> None:
        self._accidents = self._accidents + 1 if outcome.accident else 0
        if outcome.need:
            self._needs[outcome.need] += 1
            self.undecided += 1
        if report := self.options.progress:
            counts = {"reused": self.reused, "undecided": self.undecided}
            report(Progress(task=self.task, phase=self.phase, cost=self.cost, budget=self.budget, **counts))

    def _roll(self, arm: Arm, *, here: bool = False) -> Work[Outcome]:
        base, trace = self._bases[arm.run], self.options.trace
        try:
            if self._workers and not here:
                rolled = yield from self._workers.roll(base.stage, arm, trace)
            else:
                rolled = yield from base.stage.rollout(
                    arm.interventions, at=arm.at, policy=arm.policy, meter=self.meter, trace=trace
                )
        except WorkerLost as error:
            return Outcome(need=str(error), accident=True, departed=arm.step)
        try:
            outcome = yield from self._judge(rolled, base.verifier.given(arm.reference_outputs))
        except Exception as error:
            need = f"The verifier raised {type(error).__name__} on some rollouts ({error!s:.200}). Mend it."
            outcome = Outcome(need=need, accident=True)
        if outcome.passed and rolled.tape is not None:
            self._passing.setdefault(arm, rolled)
        made = {(step.address, step.action_hash) for step in rolled.steps if step.status == "completed"}
        changed = (s.index for s in base.decisions if s.index >= arm.step and (s.address, s.action_hash) not in made)
        trust = rolled.trust
        flags = {"stale_tools": trust.stale_tools, "unfired": trust.unfired} if trust else {}
        departed = next(changed, len(arm.run.steps))
        return outcome.model_copy(update={"departed": departed, "cost": rolled.cost, "run": rolled, **flags})

    def _judge(self, run: Run, verifier: Verifier, *, run_is_base: bool = False) -> Work[Outcome]:
        if run.status == "failed" and (run_is_base or not undecided(run)):
            return Outcome(passed=False, score=0.0)
        if run_is_base and run.status != "completed":
            return Outcome(need=f"The run is {run.status}, so it has no outcome yet. Resume it first.")
        if not run_is_base and (outcome := undecided(run)):
            return outcome
        score = yield from verifier.score(run)
        if self._answer:
            answer: str | None = digest(self._answer(run.values))
        else:
            answer = next((call.response_hash for call in reversed(run.calls) if call.kind == "model"), None)
        return Outcome(passed=score >= verifier.threshold, score=score, answer=answer)
