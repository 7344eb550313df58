"""Rollouts on a `concurrent.futures.Executor`, whose workers may be other processes or machines.

A job that is pickled carries the run's export and the graph's import path, so a worker needs no database.
A verifier runs in the calling process, unless it takes the world of the rollout's sandbox.
"""

import asyncio
import copy
import pkgutil
import sys
import uuid
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pickle import PicklingError
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter, Reading
from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.scoring import Rolled, Scorer, roll
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.exports.bundle import dumps, loads
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import RolloutRunner, open_runner
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, blocking, run_sync, twin

ATTEMPTS = 3
"""How often one rollout is sent, if its worker dies or its loan is too small for a single call."""
_RUNNERS_LOCK = module_lock()


class WorkerLost(Exception):
    """No worker lived to finish the rollout."""


@dataclass(frozen=True)
class RunnerRecipe:
    """How a worker builds a runner of its own."""

    id: str
    graph: str
    export: bytes
    settings: dict[str, Any]

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunnerRecipe) and other.id == self.id


class LocalRunner:
    """A runner in this process, and its recipe, which is made only if a job leaves."""

    def __init__(self, engine: Engine, runner: RolloutRunner, graph: str | None) -> None:
        self.engine, self.runner, self._graph = engine, runner, graph

    @cached_property
    def recipe(self) -> RunnerRecipe:
        engine = self.engine
        settings = {"virtual_time": engine.virtual_time, "context": engine.context, "assistant": engine.assistant.given}
        settings["policy"] = ReplayPolicy(sandbox=self.runner.policy.sandbox)
        path = self._graph or _import_path(engine.graph)
        return RunnerRecipe(uuid.uuid4().hex, path, dumps(engine.history, self.runner.run, for_worker=True), settings)


@dataclass(frozen=True)
class RolloutJob:
    """One rollout as it is sent to an executor, with the part of the budget that it may spend."""

    source: LocalRunner | RunnerRecipe
    rollout: dict[str, Any]
    scorer: Scorer | None
    loan: Budget
    """What it may spend. It is set aside in the analysis's budget until the job reports back."""
    largest: dict[str, float]
    is_capped: bool
    """This and `largest` are as the analysis's `BudgetMeter` has them."""
    id: str
    """Keeps an executor that merges equal tasks from merging two samples."""

    def __call__(self) -> tuple[Rolled, Reading]:
        meter = BudgetMeter(self.loan, is_capped=self.is_capped)
        meter.expect(self.largest)
        if isinstance(self.source, LocalRunner):
            return run_sync(roll(self.source.runner, self.scorer, meter, **self.rollout)), meter.reading
        with _RUNNERS_LOCK:
            runner = _runner_for(self.source)
        rolled = run_sync(roll(runner, self.scorer, meter, **self.rollout))
        return rolled._replace(run=rolled.run.model_copy(update={"tree": None})), meter.reading

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it with a recipe in place of the runner, which cannot leave this process."""
        leaving = replace(self, source=self.source.recipe) if isinstance(self.source, LocalRunner) else self
        return RolloutJob, tuple(vars(leaving).values())


class Workers:
    """Runs rollouts on the user's executor, and charges what they spend to the analysis's budget."""

    def __init__(self, executor: Executor, engine: Engine, meter: BudgetMeter, concurrency: int) -> None:
        self._executor, self._engine, self._meter, self._concurrency = executor, engine, meter, concurrency
        self._runners: dict[Run, LocalRunner] = {}

    def roll(self, runner: RolloutRunner, arm: Arm, scorer: Scorer | None, trace: bool) -> Work[Rolled]:
        """One rollout of the arm on the executor. It raises `WorkerLost` if no worker lives to finish it."""
        source = self._runners.setdefault(
            arm.run, LocalRunner(self._engine, runner, getattr(self._executor, "graph", None))
        )
        rollout = arm.options | {"trace": trace}
        meter, problem = self._meter, ""
        for _ in range(ATTEMPTS):
            ceilings = {unit: account.ceiling for unit, account in meter.accounts.items()}
            loan = yield from meter.lend(arm.price, arm.policy.max_model_calls or 0, self._concurrency)
            spent: Reading | None = BudgetMeter(loan).reading
            try:
                job = RolloutJob(source, rollout, scorer, loan, meter.largest, meter.is_capped, uuid.uuid4().hex)
                future = yield from blocking(self._executor.submit, job)
                spent = None
                try:
                    rolled, spent = yield from meter.in_time(_result_of(future))
                finally:
                    future.cancel()
                # Only a worker sees a request, so the first loans may be too small for even one call.
                has_grown = any(account.ceiling > ceilings[unit] for unit, account in spent.accounts.items())
                if spent.calls or not has_grown or not (rolled.run.trust and rolled.run.trust.out_of_budget):
                    return rolled
            except BrokenExecutor as error:
                problem = f"{error!s:.200}"
            except (PicklingError, AttributeError, TypeError) as error:
                if not any(word in str(error).lower() for word in ("pickle", "serialize")):
                    raise
                raise UsageError(
                    f"A rollout cannot be sent to or from the executor's workers: {error!s:.300}. "
                    "The policy, the context and the state must be picklable: define functions at the top of a module, "
                    "and give models by name."
                ) from error
            finally:
                meter.settle(loan, spent)
        raise WorkerLost(f"The executor lost its workers ({problem}). Run the analysis again to continue.")


def _result_of(future: Future[tuple[Rolled, Reading]]) -> Work[tuple[Rolled, Reading]]:
    return twin(future.result, partial(asyncio.wrap_future, future))


@lru_cache(maxsize=4)
def _runner_for(recipe: RunnerRecipe) -> RolloutRunner:
    """A worker's own runner, on a store in memory. It is built once for all the rollouts of a run."""
    try:
        found = pkgutil.resolve_name(recipe.graph)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"A worker cannot import the graph {recipe.graph!r}: {error}. Install it there.") from None
    found = found() if callable(found) else found
    graph = found.engine.graph if hasattr(found, "engine") else found
    graph = graph.compile() if isinstance(graph, StateGraph) else graph
    if not isinstance(graph, Pregel):
        raise UsageError(f"{recipe.graph!r} is a {type(graph).__name__}, not a graph or a function that builds one.")
    graph = copy.copy(graph)  # `Pregel.copy` forgets which classes a strict serializer may build.
    graph.checkpointer = MultiverseSaver(":memory:", serde=getattr(graph.checkpointer, "serde", None))
    engine = Engine(graph, **recipe.settings)
    return run_sync(open_runner(engine, loads(engine.history, recipe.export, trusted=True)))


def _import_path(graph: Pregel[Any]) -> str:
    """Where a worker can import the graph from, as `module:attribute`. Any module is preferred to `__main__`."""
    builder = getattr(graph, "builder", graph)
    for name, module in sorted(sys.modules.copy().items(), key=lambda item: item[0] == "__main__"):
        for attribute, value in getattr(module, "__dict__", {}).copy().items():
            if Pregel in type(value).__mro__ and (value is graph or getattr(value, "builder", None) is builder):
                return f"{name}:{attribute}"
    raise UsageError(
        "Workers in other processes import the graph, but no module holds it. Assign the compiled graph to a name "
        'at the top of a module, or give DaskExecutor its graph="module:attribute".'
    )
