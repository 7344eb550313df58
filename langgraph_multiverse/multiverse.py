"""The facade. The analyses are imported when one is called, because they load numpy and scipy."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack
from uuid import UUID

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_multiverse.analysis.options import (
    AttributeOptions,
    BacktestOptions,
    DriftOptions,
    ExperimentOptions,
    FaithfulnessOptions,
    Options,
    ShapleyOptions,
    ValidateOptions,
    refuse_unknown,
)
from langgraph_multiverse.analysis.stored_runs import score_stored
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.history.branches import PolicyLike
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.importing.detection import Given
from langgraph_multiverse.importing.importer import import_source
from langgraph_multiverse.importing.rebase import rebase
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.analysis import Attribution, Drift, Faithfulness, Preflight, Shapley
from langgraph_multiverse.records.backtest import Backtest
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.triage import FailureGroup, Triage
from langgraph_multiverse.records.validation import Case, Validation
from langgraph_multiverse.repair.options import RepairOptions, runs_to_repair
from langgraph_multiverse.replay.assistant import ModelLike
from langgraph_multiverse.replay.engine import Engine, GraphFactory
from langgraph_multiverse.replay.recorded_graph import recorded_graph
from langgraph_multiverse.replay.resume import resume
from langgraph_multiverse.sync_async import Work, iterate_async, iterate_sync, run_async, run_sync

if TYPE_CHECKING:
    from langgraph_multiverse.analysis.experiment_plan import SpecLike
    from langgraph_multiverse.records.experiment import Experiment

T = TypeVar("T")
Runs = RunLike | Iterable[RunLike]
Graph: TypeAlias = "Pregel[Any, Any, Any, Any]"
"""A compiled graph: what `StateGraph.compile`, `create_agent` and `entrypoint` give."""
Baseline: TypeAlias = "Graph | StateGraph[Any, Any, Any, Any] | Multiverse | None"
Importable = str | int | UUID | os.PathLike[str] | Iterable[object]
SaverLike = BaseCheckpointSaver[Any] | str | os.PathLike[str] | None
_OPTIONS_OF = {
    "attribute": AttributeOptions.__optional_keys__,
    "repair": RepairOptions.__optional_keys__,
    "shapley": ShapleyOptions.__optional_keys__,
    "drift": DriftOptions.__optional_keys__,
    "faithfulness": FaithfulnessOptions.__optional_keys__,
    "experiment": ExperimentOptions.__optional_keys__ | {"at", "repetitions"},
}


class Multiverse(Reader):
    """Replays, forks and analyses the runs of a graph that was compiled with a `MultiverseSaver`.

    `policy` says what its replays may do. `context` is their runtime context, which LangGraph does not checkpoint,
    or a function of `run` and `turn` that gives it. `assistant` is a chat model, or its `provider:name`, that serves
    as judge, user and proposer wherever those are not given. `factory` is for a graph that is built from a config: each
    run is replayed on what it returns for the run's recorded `configurable`.

    Each method that runs the graph has an async twin whose name begins with `a`.
    """

    def __init__(
        self,
        graph: Graph,
        policy: PolicyLike = None,
        virtual_time: bool = False,
        context: Any = None,
        *,
        assistant: ModelLike | None = None,
        factory: GraphFactory | None = None,
    ) -> None:
        self.engine = Engine(graph, policy, virtual_time, context, assistant, factory)
        super().__init__(self.engine.history)
        self.graph = recorded_graph(self.engine)
        """The same graph, with the handler attached and its store recorded."""

    def replay(self, of: RunLike | Branch, *, policy: PolicyLike = None) -> Run:
        """Run today's code against a run's record with nothing live, or run a branch. Either gets a new thread."""
        return run_sync(self.engine.replay(of, policy))

    async def areplay(self, of: RunLike | Branch, *, policy: PolicyLike = None) -> Run:
        """The async form of `replay`."""
        return await run_async(self.engine.replay(of, policy))

    def stream_replay(self, of: RunLike | Branch, *, policy: PolicyLike = None, **options: Any) -> Iterator[Any]:
        """`replay`, yielding what `graph.stream(**options)` does. `replays` then has the run."""
        return iterate_sync(self.engine.replay(of, policy, options))

    def astream_replay(self, of: RunLike | Branch, *, policy: PolicyLike = None, **options: Any) -> AsyncIterator[Any]:
        """The async form of `stream_replay`."""
        return iterate_async(self.engine.replay(of, policy, options))

    def resume(self, run: RunLike) -> Run:
        """Go on with a thread that crashed or failed. Calls that had finished are served; new ones are live."""
        return run_sync(resume(self.engine, run))

    async def aresume(self, run: RunLike) -> Run:
        """The async form of `resume`."""
        return await run_async(resume(self.engine, run))

    def import_run(
        self, source: Importable, saver: SaverLike = None, thread_id: str | None = None, *, project: str | None = None
    ) -> Run:
        """Another tool's record as a run: today's graph runs on its inputs, and is served its answers. Nothing is live.

        `source` is a list of messages, a file of messages or of LangSmith runs, a LangSmith trace's URL or id, or a
        thread's id: in `saver`, in the LangSmith `project`, or migrated to this database. `thread_id` is the new run's.
        The same source is imported once, and found again after that.
        """
        return run_sync(import_source(self.engine, Given(source, saver, project), thread_id))

    async def aimport_run(
        self, source: Importable, saver: SaverLike = None, thread_id: str | None = None, *, project: str | None = None
    ) -> Run:
        """The async form of `import_run`."""
        return await run_async(import_source(self.engine, Given(source, saver, project), thread_id))

    def rebase(self, run: RunLike) -> Run:
        """The run as today's code makes it, given the recorded answers. The original stays. Nothing is live.

        A run that still replays is returned as it is, and so is an earlier rebase that does.
        """
        return run_sync(rebase(self.engine, run))

    async def arebase(self, run: RunLike) -> Run:
        """The async form of `rebase`."""
        return await run_async(rebase(self.engine, run))

    def triage(
        self, runs: Runs | None = None, verifier: VerifierLike | None = None, **options: Unpack[Options]
    ) -> Triage:
        """Judge the runs, by default all, keep their scores, and group those that failed.

        A label counts before the verifier. With neither, a run fails if it shows an exception, loop or tool error.
        """
        return run_sync(self._triage(runs, verifier, options))

    async def atriage(
        self, runs: Runs | None = None, verifier: VerifierLike | None = None, **options: Unpack[Options]
    ) -> Triage:
        """The async form of `triage`."""
        return await run_async(self._triage(runs, verifier, options))

    def backtest(
        self,
        runs: Runs | None,
        verifier: VerifierLike | None = None,
        baseline: Baseline = None,
        **options: Unpack[BacktestOptions],
    ) -> Backtest:
        """Say whether this graph does better or worse on recorded runs than `baseline`, the graph as it was.

        Without a verifier it says which decisions change. Without a baseline it only finds the changed requests.
        """
        return run_sync(self._backtest(runs, verifier, baseline, options))

    async def abacktest(
        self,
        runs: Runs | None,
        verifier: VerifierLike | None = None,
        baseline: Baseline = None,
        **options: Unpack[BacktestOptions],
    ) -> Backtest:
        """The async form of `backtest`."""
        return await run_async(self._backtest(runs, verifier, baseline, options))

    def preflight(
        self, run: Runs, verifier: VerifierLike | None = None, *, task: str = "attribute", **options: Any
    ) -> Preflight:
        """What an analysis would lack for a verdict, and its likely calls and dollars. Nothing is called live.

        `task` is `attribute`, `repair`, `shapley`, `drift` or `faithfulness`, and the options are that method's.
        For `experiment` it prices one hypothesis and its control: `repetitions` rollouts each, from the step `at`.
        """
        return run_sync(self._preflight(run, verifier, task, options))

    async def apreflight(
        self, run: Runs, verifier: VerifierLike | None = None, *, task: str = "attribute", **options: Any
    ) -> Preflight:
        """The async form of `preflight`."""
        return await run_async(self._preflight(run, verifier, task, options))

    def attribute(self, run: RunLike, verifier: VerifierLike, **options: Unpack[AttributeOptions]) -> Attribution:
        """Find the step that lost a run or, if redoing never helps, the inputs that doom it."""
        return run_sync(self._attribute(run, verifier, options))

    async def aattribute(
        self, run: RunLike, verifier: VerifierLike, **options: Unpack[AttributeOptions]
    ) -> Attribution:
        """The async form of `attribute`."""
        return await run_async(self._attribute(run, verifier, options))

    def shapley(self, run: RunLike, verifier: VerifierLike, **options: Unpack[ShapleyOptions]) -> Shapley:
        """Share the blame for a failure among the run's steps, or among its inputs."""
        return run_sync(self._shapley(run, verifier, options))

    async def ashapley(self, run: RunLike, verifier: VerifierLike, **options: Unpack[ShapleyOptions]) -> Shapley:
        """The async form of `shapley`."""
        return await run_async(self._shapley(run, verifier, options))

    def faithfulness(
        self, run: RunLike, verifier: VerifierLike, **options: Unpack[FaithfulnessOptions]
    ) -> Faithfulness:
        """Mask the run's reasoning, to learn whether it caused the answer."""
        return run_sync(self._faithfulness(run, verifier, options))

    async def afaithfulness(
        self, run: RunLike, verifier: VerifierLike, **options: Unpack[FaithfulnessOptions]
    ) -> Faithfulness:
        """The async form of `faithfulness`."""
        return await run_async(self._faithfulness(run, verifier, options))

    def drift(self, run: RunLike, verifier: VerifierLike, **options: Unpack[DriftOptions]) -> Drift:
        """Chart the run's chance of success, and its health, from step to step."""
        return run_sync(self._drift(run, verifier, options))

    async def adrift(self, run: RunLike, verifier: VerifierLike, **options: Unpack[DriftOptions]) -> Drift:
        """The async form of `drift`."""
        return await run_async(self._drift(run, verifier, options))

    def experiment(
        self, spec: "SpecLike", verifier: VerifierLike | None = None, **options: Unpack[ExperimentOptions]
    ) -> "Experiment":
        """Roll out each hypothesis of a spec beside an unpatched control. The arguments override the spec.

        `spec` is the path of a YAML or JSON file, a mapping or an `ExperimentSpec`. Rollouts are stored, so an
        experiment that was interrupted continues where it stopped.
        """
        return run_sync(self._experiment(spec, verifier, options))

    async def aexperiment(
        self, spec: "SpecLike", verifier: VerifierLike | None = None, **options: Unpack[ExperimentOptions]
    ) -> "Experiment":
        """The async form of `experiment`."""
        return await run_async(self._experiment(spec, verifier, options))

    def repair(self, run: Runs | FailureGroup, verifier: VerifierLike, **options: Unpack[RepairOptions]) -> Repair:
        """Find, validate and minimise a fix for a failed run, or the one fix that mends the most of several.

        Of a group from `triage` it takes a few runs, and the group's guards unless others are given.
        """
        return run_sync(self._repair(run, verifier, options))

    async def arepair(
        self, run: Runs | FailureGroup, verifier: VerifierLike, **options: Unpack[RepairOptions]
    ) -> Repair:
        """The async form of `repair`."""
        return await run_async(self._repair(run, verifier, options))

    def validate(
        self, fix: Repair, verifier: VerifierLike, cases: Iterable[Case], **options: Unpack[ValidateOptions]
    ) -> Validation:
        """Try a fix on other runs and on new inputs, each beside a control without it."""
        return run_sync(self._validate(fix, verifier, cases, options))

    async def avalidate(
        self, fix: Repair, verifier: VerifierLike, cases: Iterable[Case], **options: Unpack[ValidateOptions]
    ) -> Validation:
        """The async form of `validate`."""
        return await run_async(self._validate(fix, verifier, cases, options))

    def _verifier(self, given: VerifierLike, reference_outputs: Any) -> Verifier:
        return Verifier(given, reference_outputs, assistant=self.engine.assistant)

    def _score(self, run: Run, verifier: Verifier, given: ReplayPolicy) -> Work[float]:
        return score_stored(self.engine, run, verifier, given)

    def _backtest(
        self, runs: Runs | None, verifier: VerifierLike | None, baseline: Baseline, options: BacktestOptions
    ) -> Work[Backtest]:
        from langgraph_multiverse.backtest.backtest import backtest

        earlier = baseline.engine if isinstance(baseline, Multiverse) else baseline
        return backtest(self.engine, runs, verifier, earlier, options)

    def _triage(self, runs: Runs | None, verifier: VerifierLike | None, options: Options) -> Work[Triage]:
        from langgraph_multiverse.triage.triage import triage

        return triage(self.engine, runs, verifier, options)

    def _preflight(
        self, run: Runs, verifier: VerifierLike | None, task: str, options: Mapping[str, Any]
    ) -> Work[Preflight]:
        from langgraph_multiverse.analysis.preflight import preflight

        refuse_unknown([task], _OPTIONS_OF, "task")
        refuse_unknown(options, _OPTIONS_OF[task])
        return preflight(self.engine, run, verifier, task, options)

    def _attribute(self, run: RunLike, verifier: VerifierLike, options: AttributeOptions) -> Work[Attribution]:
        from langgraph_multiverse.analysis.attribution import attribute

        return self._analyse(attribute, run, verifier, options, AttributeOptions.__optional_keys__)

    def _shapley(self, run: RunLike, verifier: VerifierLike, options: ShapleyOptions) -> Work[Shapley]:
        from langgraph_multiverse.analysis.shapley import shapley

        return self._analyse(shapley, run, verifier, options, ShapleyOptions.__optional_keys__)

    def _faithfulness(self, run: RunLike, verifier: VerifierLike, options: FaithfulnessOptions) -> Work[Faithfulness]:
        from langgraph_multiverse.analysis.faithfulness import faithfulness

        return self._analyse(faithfulness, run, verifier, options, FaithfulnessOptions.__optional_keys__)

    def _drift(self, run: RunLike, verifier: VerifierLike, options: DriftOptions) -> Work[Drift]:
        from langgraph_multiverse.analysis.drift import drift

        return self._analyse(drift, run, verifier, options, DriftOptions.__optional_keys__)

    def _analyse(
        self,
        analysis: Callable[..., Work[T]],
        run: RunLike,
        verifier: VerifierLike,
        options: Mapping[str, Any],
        known: Iterable[str],
    ) -> Work[T]:
        from langgraph_multiverse.analysis.analyse import analyse

        return analyse(self.engine, analysis, run, verifier, options, known)

    def _experiment(
        self, spec: "SpecLike", verifier: VerifierLike | None, options: ExperimentOptions
    ) -> "Work[Experiment]":
        from langgraph_multiverse.analysis.experiment import experiment

        return experiment(self.engine, spec, verifier, **options)

    def _repair(self, run: Runs | FailureGroup, verifier: VerifierLike, options: RepairOptions) -> Work[Repair]:
        from langgraph_multiverse.repair.search import repair

        if isinstance(run, FailureGroup):
            options = options if "guard" in options else {**options, "guard": run.guards}
            run = runs_to_repair(run)
        return repair(self.engine, run, verifier, options)

    def _validate(
        self, fix: Repair, verifier: VerifierLike, cases: Iterable[Case], options: ValidateOptions
    ) -> Work[Validation]:
        from langgraph_multiverse.analysis.validation import validate

        refuse_unknown(options, ValidateOptions.__optional_keys__)
        return validate(self.engine, fix, verifier, list(cases), **options)
