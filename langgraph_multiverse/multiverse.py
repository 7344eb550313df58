"""The facade."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from langgraph_multiverse.analysis.experiment_facade import Experiments
from langgraph_multiverse.analysis.facade import Analyses
from langgraph_multiverse.history.branches import PolicyLike
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.repair.facade import Repairs
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.recorded_graph import recorded_graph
from langgraph_multiverse.replay.resume import resume
from langgraph_multiverse.sync_async import iterate_async, iterate_sync, run_async, run_sync


class Multiverse(Reader, Analyses, Experiments, Repairs):
    """Replays, forks and analyses the runs of a graph that was compiled with a `MultiverseSaver`.

    `context` is the runtime context for replays, since LangGraph does not checkpoint it.
    """

    def __init__(self, graph: Any, policy: PolicyLike = None, virtual_time: bool = False, context: Any = None) -> None:
        self.engine = Engine(graph, policy, virtual_time, context)
        super().__init__(self.engine)
        self.graph = recorded_graph(self.engine)
        """The same graph, with the handler attached and its store recorded."""

    def replay(self, of: RunLike | Branch, *, policy: PolicyLike = None) -> Run:
        """Run today's code against a run's record with nothing live, or run a branch. Either gets a new thread."""
        return run_sync(self.engine.replay(of, policy))

    async def areplay(self, of: RunLike | Branch, *, policy: PolicyLike = None) -> Run:
        return await run_async(self.engine.replay(of, policy))

    def stream_replay(self, of: RunLike | Branch, *, policy: PolicyLike = None, **options: Any) -> Iterator[Any]:
        """`replay`, yielding what `graph.stream(**options)` does. `replays` then has the run."""
        return iterate_sync(self.engine.replay(of, policy, options))

    def astream_replay(self, of: RunLike | Branch, *, policy: PolicyLike = None, **options: Any) -> AsyncIterator[Any]:
        return iterate_async(self.engine.replay(of, policy, options))

    def resume(self, run: RunLike) -> Run:
        """Go on with a thread that crashed or failed. Calls that had finished are served; new ones are live."""
        return run_sync(resume(self.engine, run))

    async def aresume(self, run: RunLike) -> Run:
        return await run_async(resume(self.engine, run))
