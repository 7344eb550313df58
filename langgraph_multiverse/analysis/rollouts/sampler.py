"""`Rollouts`, through which every analysis checks its runs, draws its evidence and stores its result."""

import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, Unpack

from langgraph_multiverse.analysis.options import Options, checked
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.checked_runs import CheckedRuns
from langgraph_multiverse.analysis.rollouts.credibility import Credibility
from langgraph_multiverse.analysis.rollouts.drawing import Draws, OutOfBudget, StartOver
from langgraph_multiverse.analysis.rollouts.examples import ExampleRollouts
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome
from langgraph_multiverse.analysis.rollouts.rebasing import saying_what_differs
from langgraph_multiverse.analysis.rollouts.roller import Roller
from langgraph_multiverse.analysis.rollouts.scoring import Scorer
from langgraph_multiverse.analysis.rollouts.workers import Workers
from langgraph_multiverse.analysis.stats.statistics import tally
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.records.advised import with_advice
from langgraph_multiverse.records.analysis import Analysis, Budget, Progress, Tally
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Cost, Run, Step
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import RolloutRunner
from langgraph_multiverse.sync_async import Work, blocking

__all__ = ["OutOfBudget", "Rollouts"]

A = TypeVar("A", bound=Analysis)
T = TypeVar("T")

AS_ASKED = ("experiment", "validate")
"""The tasks that draw the rollouts which their caller named, however those end."""
MOST_NEEDS = 5
"""How many needs a result lists: as many as a person will read."""


class Rollouts:
    """The rollouts of one analysis: `check` a run, name an `arm` of it, `draw` outcomes, and `publish` the result.

    An analysis decides only which arms to draw and what their tallies mean. Whatever must hold of every analysis is
    done here, by parts that share one `BudgetMeter` and one `Credibility`. `CheckedRuns` proves that a run replays
    before anything is paid for. `Draws` takes stored outcomes where it may, and has `Roller` make the others, several
    at a time. `ExampleRollouts` stores the few that a person will look at.

    Drawing can end in two ways besides success. `OutOfBudget` is the analysis's to catch: the outcomes so far still
    count, and it concludes from them. `StartOver` is raised when new rollouts contradict stored ones, and `conduct`
    then runs the whole analysis again, on the new ones alone. So an analysis keeps no state outside that call.
    """

    def __init__(
        self,
        engine: Engine,
        verifier: VerifierLike,
        *,
        task: str,
        answer: Callable[[Any], object] | None = None,
        step: Step | int | None = None,
        **options: Unpack[Options],
    ) -> None:
        """`answer` picks from a final state what `Outcome.answer` hashes; by default the last model response.

        With `step`, each run is judged as it stood after that step.
        """
        self.engine = engine
        self.step = step.index if isinstance(step, Step) else step
        self.task = task
        self.phase = task
        """What the analysis is doing, in words for `Progress`."""
        self.guess: int | None = None
        """The step that an attribution suspects most so far."""
        self.options = settings = checked(options)
        self.concurrency = settings.concurrency
        self.meter = meter = BudgetMeter.for_given(settings.budget)
        self.rng = random.Random(settings.seed or 0)
        self._began = time.time()
        judge = Verifier(verifier, settings.reference_outputs, settings.threshold, assistant=engine.assistant)
        workers = Workers(settings.executor, engine, meter, self.concurrency) if settings.executor else None
        stops_early = task not in AS_ASKED and step is None
        self._credibility = credibility = Credibility(judge.role)
        self._runs = runs = CheckedRuns(engine, Scorer(judge, answer), settings, meter, credibility, self.step)
        self._roller = roller = Roller(runs, meter, credibility, workers, trace=settings.trace)
        self._draws = Draws(runs, roller, meter, credibility, concurrency=self.concurrency, stops_early=stops_early)
        self.examples = ExampleRollouts(engine.history, runs, roller, meter)

    # Checking runs

    def check(self, run: Run, reference_outputs: object = None) -> Work[Outcome]:
        """Make sure that the run replays, and judge it. This comes before any arm of that run."""
        return self._runs.check(run, reference_outputs)

    def on_todays_code(self, run: Run, reference_outputs: object = None) -> Work[Run]:
        """The run to analyse, checked: this one if it replays, and else its rebase."""
        return self._runs.on_todays_code(run, reference_outputs)

    def check_failure(self, run: Run, reference_outputs: object = None) -> Work[Outcome]:
        """`check`, for a run that is said to have failed."""
        return self._runs.check_failure(run, reference_outputs)

    def check_usable(self, run: Run, reference_outputs: object = None) -> Work[Outcome]:
        """`check`, for a run that may have ended in any way. If its judge or sandbox fails, no rollout is drawn."""
        return self._runs.check_usable(run, reference_outputs)

    def check_success(self, run: Run, reference_outputs: object = None) -> Work[Outcome]:
        """`check`, for a run that is said to have passed."""
        return self._runs.check_success(run, reference_outputs)

    def runner(self, run: Run) -> RolloutRunner:
        """What replays a checked run from any of its steps."""
        return self._runs[run].runner

    # Naming arms

    def arm(
        self,
        run: Run,
        interventions: Iterable[Intervention | Mapping[str, Any]] = (),
        at: int | Call | None = None,
        policy: ReplayPolicy | None = None,
    ) -> Arm:
        """An arm whose rollouts redo the run from `at`: by default from where the interventions first act."""
        return self._runs[run].arm(interventions, at, policy)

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
        return self._runs[run].decision_arm(interventions, step, policy, from_first_match=from_first_match)

    def ending_at(self, arm: Arm, step: int) -> Arm:
        """The same arm, with rollouts that end after this step."""
        return self._runs[arm.run].ending_at(arm, step)

    # Drawing

    def conduct(self, analysis: Callable[[], Work[T]]) -> Work[T]:
        """Carry out an analysis, and again if the stored rollouts turn out not to do. Every draw belongs in one."""
        try:
            return (yield from analysis())
        except StartOver as reason:
            yield from self._draws.start_over(outdated=reason.outdated)
        return (yield from analysis())

    def draw(self, arms: Sequence[Arm], *, reuse: bool = True) -> Work[list[Outcome]]:
        """One more rollout of each arm listed. Stored ones are taken as far as their cache allows."""
        return self._draws.draw(arms, self._report, reuse=reuse)

    def require_new(self) -> None:
        """Start over, with new rollouts only, if any stored one was used.

        It comes before saying that nothing helps. Such a search gives each arm a rollout or two, too few to check.
        """
        if self.reused:
            raise StartOver(outdated=False)

    def outcomes(self, arm: Arm) -> list[Outcome]:
        """What this analysis has drawn of the arm so far, without the runs."""
        return list(self._draws.outcomes[arm])

    def new_outcomes(self, arm: Arm) -> list[Outcome]:
        """Those of `outcomes` that no earlier analysis drew, in the order in which they were asked for."""
        return [outcome for outcome in self._draws.outcomes[arm] if outcome.started >= self._began]

    def tally(self, arm: Arm) -> Tally:
        """How the arm's rollouts so far have ended."""
        return tally(outcome.passed for outcome in self._draws.outcomes[arm])

    def passing(self, arm: Arm) -> Run | None:
        """A rollout of the arm that passed and is still in memory."""
        return self._roller.passing.get(arm)

    def keep_passing(self, arm: Arm, name: str) -> Work[Run | None]:
        """One passing rollout of the arm, as a thread of its own. None if the budget cannot pay for one."""
        return self.examples.keep_passing(arm, name)

    # Spending

    @property
    def budget(self) -> Budget:
        return self.meter.budget

    @property
    def cost(self) -> Cost:
        return self.meter.cost.model_copy(update={"rollouts": self._draws.rolled + self.examples.rolled})

    def allow(self, calls: int) -> None:
        """Raise the budget to so many calls, unless the caller gave a number."""
        self.meter.allow(calls)

    @contextmanager
    def sparing(self, share: float) -> Iterator[None]:
        """Spend at most this share of what is left. Rollouts that it cuts short do not stop those after it."""
        whole, self.meter.budget = self.budget, self.meter.part(share)
        try:
            yield
        finally:
            self.meter.budget = whole
            self._draws.forget_accidents()

    # Concluding

    @property
    def doubt(self) -> str | None:
        """Why none of its evidence can be believed."""
        return self._credibility.doubt

    @property
    def needs(self) -> tuple[str, ...]:
        """What would have decided the undecided rollouts, commonest first."""
        return tuple(need for need, _ in self._draws.needs.most_common(MOST_NEEDS))

    @property
    def reused(self) -> int:
        """How many of its outcomes an earlier analysis drew."""
        return self._draws.reused

    @property
    def undecided(self) -> int:
        """How many of its outcomes are neither a pass nor a failure."""
        return self._draws.undecided

    def findings(self) -> dict[str, Any]:
        """The fields that all analyses share, but for `thread_id` and `summary`."""
        stale = {name for outcome in self._draws.all_outcomes for name in outcome.stale_tools}
        counts = {"cost": self.cost, "reused": self.reused, "undecided": self.undecided}
        return {"id": uuid.uuid4().hex[:12], "needs": self.needs, "stale_tools": tuple(sorted(stale)), **counts}

    def conclude(self, result: A) -> A:
        """The result as it may be shown: less any unsound verdict, and saying what was rebased or a model gave."""
        if self.step is not None:
            result = result.model_copy(update={"step": self.step})
        return saying_what_differs(self._credibility.conclude(result, self._draws.all_outcomes), self._runs)

    def publish(self, kind: str, result: A) -> Work[A]:
        """Conclude a result and store it, so that the console can show it again."""
        judged = next((run.root_hash for run in self._runs if run.thread_id == result.thread_id), None)
        result = self.conclude(result).model_copy(update={"root_hash": judged})
        data = with_advice(result)
        yield from blocking(self.engine.store.put_document, kind, result.id, result.thread_id, data)
        return result

    def _report(self) -> None:
        if report := self.options.progress:
            counts = {"reused": self.reused, "undecided": self.undecided}
            report(
                Progress(
                    task=self.task, phase=self.phase, cost=self.cost, budget=self.budget, guess=self.guess, **counts
                )
            )
