"""Rollouts on a `concurrent.futures.Executor`, whose workers may be other processes or machines.

A job that is pickled carries the run's export and the graph's import path, so a worker needs no database.
Verifiers always run in the calling process.
"""

import asyncio
import copy
import pkgutil
import sys
import threading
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
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.exports.bundle import dumps, loads
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import RolloutRunner, open_runner
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, blocking, run_sync, twin

ATTEMPTS = 3
_RUNNERS_LOCK = threading.Lock()


class WorkerLost(Exception):
    """No worker lived to finish the rollout."""


@dataclass(frozen=True)
class Recipe:
    """How a worker builds a stage of its own."""

    id: str
    graph: str
    export: bytes
    settings: dict[str, Any]

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and other.id == self.id


class Site:
    """A stage in this process, and its recipe, which is made only if a job leaves."""

    def __init__(self, engine: Engine, runner: RolloutRunner, graph: str | None) -> None:
        self.engine, self.runner, self._graph = engine, runner, graph

    @cached_property
    def recipe(self) -> Recipe:
        engine = self.engine
        settings = {"virtual_time": engine.virtual_time, "context": engine.context}
        path = self._graph or _import_path(engine.graph)
        return Recipe(uuid.uuid4().hex, path, dumps(engine.history, self.runner.run, replays=False), settings)


@dataclass(frozen=True)
class RolloutJob:
    """One rollout as it is sent to an executor, with the part of the budget that it may spend."""

    site: Site | Recipe
    rollout: dict[str, Any]
    loan: Budget
    largest_call: int
    id: str
    """Keeps an executor that merges equal tasks from merging two samples."""

    def __call__(self) -> tuple[Run, Reading]:
        meter = BudgetMeter(self.loan, self.largest_call)
        if isinstance(self.site, Site):
            rolled = run_sync(self.site.runner.rollout(**self.rollout, meter=meter))
        else:
            with _RUNNERS_LOCK:
                runner = _runner_for(self.site)
            rolled = run_sync(runner.rollout(**self.rollout, meter=meter)).model_copy(update={"tree": None})
        return rolled, meter.reading

    def __reduce__(self) -> tuple[Any, ...]:
        leaving = replace(self, site=self.site.recipe) if isinstance(self.site, Site) else self
        return RolloutJob, tuple(vars(leaving).values())


class Workers:
    """Runs rollouts on the user's executor, and charges what they spend to the analysis's budget."""

    def __init__(self, executor: Executor, engine: Engine, meter: BudgetMeter, concurrency: int) -> None:
        self._executor, self._engine, self._meter, self._concurrency = executor, engine, meter, concurrency
        self._sites: dict[Run, Site] = {}

    def roll(self, runner: RolloutRunner, arm: Arm, trace: bool) -> Work[Run]:
        site = self._sites.setdefault(arm.run, Site(self._engine, runner, getattr(self._executor, "graph", None)))
        rollout = {"interventions": arm.interventions, "at": arm.at, "policy": arm.policy, "trace": trace}
        meter, problem = self._meter, ""
        for _ in range(ATTEMPTS):
            ceiling = meter.ceiling
            loan = yield from meter.lend(arm.price, arm.policy.max_model_calls or 0, self._concurrency)
            spent: Reading | None = Reading()
            try:
                job = RolloutJob(site, rollout, loan, meter.largest_call, uuid.uuid4().hex)
                future = yield from blocking(self._executor.submit, job)
                spent = None
                try:
                    rolled, spent = yield from meter.in_time(_result_of(future))
                finally:
                    future.cancel()
                # Only a worker sees a request, so the first loans may be too small for even one call.
                if spent.calls or spent.ceiling <= ceiling or not (rolled.trust and rolled.trust.out_of_budget):
                    return rolled
            except BrokenExecutor as error:
                problem = f"{error!s:.200}"
            except (PicklingError, AttributeError, TypeError) as error:
                if not any(word in str(error).lower() for word in ("pickle", "serialize")):
                    raise
                raise UsageError(
                    f"A rollout cannot be sent to or from the executor's workers: {error!s:.300}. "
                    "Stubs, context and state must be picklable; define functions at the top of a module."
                ) from error
            finally:
                meter.settle(loan, spent)
        raise WorkerLost(f"The executor lost its workers ({problem}). Run the analysis again to continue.")


def _result_of(future: Future[tuple[Run, Reading]]) -> Work[tuple[Run, Reading]]:
    return twin(future.result, partial(asyncio.wrap_future, future))


@lru_cache(maxsize=4)
def _runner_for(recipe: Recipe) -> RolloutRunner:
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


def _import_path(graph: Any) -> str:
    builder = getattr(graph, "builder", graph)
    for name, module in sorted(sys.modules.copy().items(), key=lambda item: item[0] == "__main__"):
        for attribute, value in getattr(module, "__dict__", {}).copy().items():
            if Pregel in type(value).__mro__ and (value is graph or getattr(value, "builder", None) is builder):
                return f"{name}:{attribute}"
    raise UsageError(
        "Workers in other processes import the graph, but no module holds it. Assign the compiled graph to a name "
        'at the top of a module, or give DaskExecutor its graph="module:attribute".'
    )
