"""Running a graph against the record, into a thread of its own."""

import dataclasses
import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from langgraph_multiverse.capture import virtual_time as real_clock_patch
from langgraph_multiverse.compat.graphs import lacks_sync_form, saver_of
from langgraph_multiverse.compat.requirements import require_supported
from langgraph_multiverse.errors import NotFoundError, StorageError, UsageError
from langgraph_multiverse.exports.untrusted import blaming_the_file, require_given
from langgraph_multiverse.history.answers import BranchAnswers
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import (
    PolicyLike,
    as_policy,
    bindings_of,
    inherited_bindings,
    require_in_process,
)
from langgraph_multiverse.history.runs import REPLAY_MARK, History, ReplayOf, RunLike, last_turn
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import AdoptingSink, JournalSink
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay.assistant import Assistant, ModelLike
from langgraph_multiverse.replay.calls.chain import policy_responders
from langgraph_multiverse.replay.graph.invoker import GraphTarget
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.runner import run_replay
from langgraph_multiverse.replay.sandbox import OpenSandbox, in_sandbox
from langgraph_multiverse.replay.starts import first_turn, start_before
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.turns.recorded import RecordedTurns
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, blocking

GraphFactory = Callable[[RunnableConfig], Any]
"""Builds the compiled graph for a config, as a LangGraph server's graph factory does."""

BUILT_GRAPHS = 32
"""How many of a factory's graphs are kept: more than the runs that one repair holds open."""


class Engine:
    """A graph with its store, and the settings that all its replays share.

    It keeps nothing of any one replay, so threads and tasks may share it. `plan` checks and settles what a replay will
    do, `target` says where it runs, and `play_stored` takes both to `run_replay`. Rollouts, resumes and imports use the
    first two, and call the driver themselves.
    """

    def __init__(
        self,
        graph: object,
        policy: PolicyLike = None,
        virtual_time: bool = False,
        context: object = None,
        assistant: ModelLike | None = None,
        factory: GraphFactory | None = None,
    ) -> None:
        if not isinstance(graph, Pregel):
            raise UsageError(
                f"Expected a compiled graph, and got {type(graph).__name__}. "
                "Pass builder.compile(checkpointer=MultiverseSaver('runs.db'))."
            )
        if not isinstance(graph.checkpointer, MultiverseSaver):
            has = f"is on {type(graph.checkpointer).__name__}" if graph.checkpointer else "has no checkpointer"
            raise UsageError(
                f"This graph {has}. Compile it with checkpointer=MultiverseSaver('runs.db'). "
                "`multiverse migrate` copies the threads of a stock SQLite or PostgreSQL saver."
            )
        self.history = History(saver_of(graph), graph)
        self.saver, self.store = self.history.saver, self.history.store
        self.graph: Pregel[Any] = graph
        self.store.shared.schemas.add(graph)
        self.policy = as_policy(policy)
        self.virtual_time = virtual_time
        self.context = context
        self.assistant = Assistant(assistant)
        self.factory = factory
        self._built = lru_cache(BUILT_GRAPHS)(self._build)
        if virtual_time:
            real_clock_patch.install()

    def settings(self) -> dict[str, Any]:
        """What it was given beside its graph, by the names of the parameters."""
        given = {name: getattr(self, name) for name in ("policy", "virtual_time", "context", "factory")}
        return given | {"assistant": self.assistant.given}

    def graph_for(self, run: Run) -> Pregel[Any]:
        """The graph as the factory builds it for the run's recorded `configurable`."""
        return self._built(json.dumps(run.configurable, sort_keys=True)) if self.factory else self.graph

    def _build(self, configurable: str) -> Pregel[Any]:
        assert self.factory
        if not isinstance(built := self.factory({"configurable": json.loads(configurable)}), Pregel):
            raise UsageError(f"The factory must return a compiled graph, and returned {type(built).__name__}.")
        self.store.shared.schemas.add(built)
        return built

    @cached_property
    def is_async_only(self) -> bool:
        """Whether some node or router has no sync form, so that even a sync caller's replay needs an event loop."""
        graphs = [self.graph, *(subgraph for _, subgraph in self.graph.get_subgraphs(recurse=True))]
        parts = [
            part
            for graph in graphs
            for node in getattr(graph, "nodes", {}).values()
            for part in (node.bound, *node.writers)
        ]
        return any(map(lacks_sync_form, parts))

    def target(self, thread_id: str, run: Run, **changes: Any) -> GraphTarget:
        """The run's graph on a thread of the store."""
        sink = JournalSink(self.store, thread_id)
        target = GraphTarget(self.graph_for(run), self.saver, sink, thread_id, self.context, self.is_async_only)
        return dataclasses.replace(target, **changes)

    def plan(
        self,
        base_run: BaseRun,
        policy: ReplayPolicy,
        fork_point: ForkPoint,
        bindings: list[BoundIntervention],
        **options: Any,
    ) -> Plan:
        """A `Plan` with the engine's settings. It raises for all that would keep the replay from starting."""
        require_supported()
        base_run.require_whole()
        require_in_process(policy, bindings)
        require_given(self.history, base_run.run, policy, bindings, self.graph)
        if policy.simulator is True:
            self.assistant.model("simulator")
        virtual = self.virtual_time or any(turn.start.virtual_time for turn in base_run.tree.turns)
        return Plan(base_run, policy, fork_point, bindings, virtual_time=virtual, assistant=self.assistant, **options)

    def plan_replay(self, of: RunLike | Branch, policy: PolicyLike) -> Plan:
        """The plan of `mv.replay`: a branch under its own policy, or a run just as it was recorded."""
        if isinstance(of, str) and not self.store.thread(of):
            with suppress(NotFoundError):
                of = self.history.branch(of)
        if isinstance(of, Branch):
            base_run = BaseRun(self.history, self.history.base_of(of))
            bindings, fork_point = bindings_of(of, base_run)
            stated = self.policy.overridden_by(of.policy).overridden_by(as_policy(policy))
            answers = BranchAnswers.of(self.history, of)
            return self.plan(base_run, stated, fork_point, bindings, branch_id=of.id, answers=answers)
        base_run = BaseRun(self.history, self.history.run(of))
        stated = self.policy.overridden_by(ReplayPolicy(models="recorded")).overridden_by(as_policy(policy))
        bindings, strict = inherited_bindings(self.history, base_run.run), stated.models == "recorded"
        return self.plan(
            base_run, stated, ForkPoint(base_run.tree, 0), bindings, branch_id=base_run.run.branch_id, strict=strict
        )

    def replay(
        self, of: RunLike | Branch, policy: PolicyLike = None, stream: Mapping[str, Any] | None = None
    ) -> Work[Run]:
        """Replay a run or a branch into a new thread. With options to `stream`, it emits the graph's chunks."""
        plan = yield from blocking(self.plan_replay, of, policy)
        with blaming_the_file(self.history, plan.base_run.run):
            return (yield from self.play_stored(plan, stream=stream))

    def play_stored(self, plan: Plan, *, stream: Mapping[str, Any] | None = None) -> Work[Run]:
        """Carry out a plan in a new thread, within its sandbox if it has one."""
        return in_sandbox(plan.policy.sandbox, plan.original, partial(self._play_stored, plan, stream))

    def _play_stored(self, plan: Plan, stream: Mapping[str, Any] | None, sandbox: OpenSandbox | None) -> Work[Run]:
        plan = dataclasses.replace(plan, sandbox=sandbox)
        base_run, base, kept = plan.base_run, plan.original, plan.kept_from is not None
        stored = BaseRun(self.history, base) if kept else base_run
        start = yield from blocking(start_before, stored, first_turn(stored, plan.latest_start), self.graph.channels)
        origin = ReplayOf(
            thread_id=f"{base_run.root_thread_id}{REPLAY_MARK}{secrets.token_hex(5)}",
            base_thread_id=base.thread_id,
            base_checkpoint_id=base.checkpoint_id,
            base_turn=last_turn(base),
            branch_id=plan.branch_id,
            inherited=len(start.entries),
        )
        yield from blocking(self._open_thread, origin)
        changes = {"sink": AdoptingSink(self.store, origin.thread_id), "traced": False} if kept else {"stream": stream}
        target, turns = self.target(origin.thread_id, base, **changes), RecordedTurns(plan, start)
        revise = (lambda own: base_run.run.trust or own) if kept else None
        with ExitStack() as lease:
            with suppress(StorageError):  # It then only reads as stopped until it ends.
                lease.callback((yield from blocking(self.store.lease, origin.thread_id)))
            done = yield from run_replay(plan, start, target, policy_responders(plan), turns)
            run = yield from blocking(self.close_thread, origin, done.replay, revise)
        done.replay.raise_ending(run)
        return run

    def _open_thread(self, origin: ReplayOf) -> None:
        """Create a replay's thread, owned by its base run's, so that it is deleted with that."""
        self.store.adopt(origin.thread_id, origin.base_thread_id)
        self.store.put_document("replay", origin.thread_id, origin.thread_id, origin.model_dump(mode="json"))
        self.store.audit(
            "replay", origin.base_thread_id, {"thread_id": origin.thread_id, "branch_id": origin.branch_id}
        )

    def close_thread(
        self, origin: ReplayOf, replay: ReplayState, revise: Callable[[Trust], Trust] | None = None
    ) -> Run:
        """Write out what a replay has recorded, and how far it can be trusted."""
        thread_id = origin.thread_id
        self.store.flush(thread_id)
        state = snapshot_of(self.graph, thread_id)
        lineage = {"base_thread_id": origin.base_thread_id, "branch_id": origin.branch_id}
        head = state.config["configurable"].get("checkpoint_id")
        run = build_run(replay.tree, thread_id, lambda: state.values, checkpoint_id=head, **lineage)
        trust = revise(replay.trust(run)) if revise else replay.trust(run)
        closed = origin.model_copy(update={"trust": trust, "status": run.status})
        self.store.put_document("replay", thread_id, thread_id, closed.model_dump(mode="json"))
        return run.with_trust(trust)
