"""Running a graph against the record, into a thread of its own."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from langgraph.pregel import Pregel

from langgraph_multiverse.capture import virtual_time as real_clock_patch
from langgraph_multiverse.compat.graphs import lacks_sync_form, saver_of
from langgraph_multiverse.errors import NotFoundError, ReplayError, UsageError
from langgraph_multiverse.exports.untrusted import blaming_the_file, require_given
from langgraph_multiverse.history.base_run import Source
from langgraph_multiverse.history.branches import (
    Forks,
    PolicyLike,
    as_policy,
    require_in_process,
)
from langgraph_multiverse.history.runs import REPLAY_MARK, ReplayOf, RunLike, last_turn
from langgraph_multiverse.interventions.bound import Aim
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import AdoptingSink, JournalSink
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay.invoker import Venue
from langgraph_multiverse.replay.starts import first_feed, start_before
from langgraph_multiverse.replay.state import Plan, Session, Stop
from langgraph_multiverse.replay.tracing import trace_metadata
from langgraph_multiverse.replay.turns import Player
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, blocking, on_a_loop

T = TypeVar("T")


class Engine(Forks):
    def __init__(self, graph: Any, policy: PolicyLike = None, virtual_time: bool = False, context: Any = None) -> None:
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
        super().__init__(saver_of(graph))
        self.graph: Any = graph
        self.store.shared.schemas.add(graph)
        self.policy = as_policy(policy)
        self.virtual_time = virtual_time
        self.context = context
        self.schema = getattr(getattr(graph, "builder", None), "state_schema", None)
        if virtual_time:
            real_clock_patch.install()

    @cached_property
    def is_async_only(self) -> bool:
        graphs = [self.graph, *(subgraph for _, subgraph in self.graph.get_subgraphs(recurse=True))]
        parts = [
            part
            for graph in graphs
            for node in getattr(graph, "nodes", {}).values()
            for part in (node.bound, *node.writers)
        ]
        return any(map(lacks_sync_form, parts))

    def specs_at(self, path: tuple[str, ...]) -> Mapping[str, Any] | None:
        graph = self.graph
        for name in path:
            subgraphs = getattr(graph.nodes.get(name), "subgraphs", [])
            if len(subgraphs) != 1 or not isinstance(graph := subgraphs[0], Pregel):
                return None
        channels: Mapping[str, Any] = graph.channels
        return channels

    def final_values(self, thread_id: str, checkpoint_id: str | None) -> Any:
        return snapshot_of(self.graph, thread_id, checkpoint_id).values

    def runnable(self, source: Source, work: Work[T]) -> Work[T]:
        """Work that runs the graph, fit for a sync caller even if the graph's nodes are async."""
        return on_a_loop(work) if source.was_awaited or self.is_async_only else work

    def plan(self, source: Source, policy: ReplayPolicy, cut: Cut, aims: list[Aim], **options: Any) -> Plan:
        source.require_whole()
        require_in_process(policy, aims)
        require_given(self, source.run, policy, aims, self.graph)
        virtual = self.virtual_time or any(feed.start.virtual_time for feed in source.tape.feeds)
        return self.with_clock(Plan(source, policy, cut, aims, virtual_time=virtual, **options))

    def with_clock(self, plan: Plan) -> Plan:
        if plan.virtual_time:
            real_clock_patch.install()
        return plan

    def plan_replay(self, of: RunLike | Branch, policy: PolicyLike) -> Plan:
        if isinstance(of, str) and not self.store.thread(of):
            with suppress(NotFoundError):
                of = self.branch(of)
        if isinstance(of, Branch):
            source = self.source(self.base_of(of))
            aims, cut = self.aims_of(of, source)
            stated = self.policy.overridden_by(of.policy).overridden_by(as_policy(policy))
            return self.plan(source, stated, cut, aims, branch_id=of.id)
        source = self.source(self.run(of))
        stated = self.policy.overridden_by(ReplayPolicy(models="recorded")).overridden_by(as_policy(policy))
        aims, strict = self.inherited_aims(source.run), stated.models == "recorded"
        return self.plan(source, stated, Cut(source.tape, 0), aims, branch_id=source.run.branch_id, strict=strict)

    def replay(
        self, of: RunLike | Branch, policy: PolicyLike = None, stream: Mapping[str, Any] | None = None
    ) -> Work[Run]:
        plan = yield from blocking(self.plan_replay, of, policy)
        with blaming_the_file(self, plan.source.run):
            return (yield from self.play_stored(plan, stream=stream))

    def play_stored(self, plan: Plan, *, base: Run | None = None, stream: Mapping[str, Any] | None = None) -> Work[Run]:
        """Replay into a new thread. `base` is the stored run behind a rollout that is being kept."""
        source, kept = plan.source, base is not None
        stored = self.source(base) if base else source
        start = yield from blocking(start_before, stored, first_feed(stored, plan.cut.index), self.graph.channels)
        base = base or source.run
        origin = ReplayOf(
            thread_id=f"{source.visible_thread_id}{REPLAY_MARK}{secrets.token_hex(5)}",
            base_thread_id=base.thread_id,
            base_checkpoint_id=base.checkpoint_id,
            base_turn=last_turn(base),
            branch_id=plan.branch_id,
            inherited=len(start.entries),
        )
        yield from blocking(self._open_thread, origin)
        session = Session(plan, (AdoptingSink if kept else JournalSink)(self.store, origin.thread_id), start.entries)
        venue = Venue(self.graph, self.saver, origin.thread_id, self.context, traced=not kept, stream=stream)
        venue.metadata = trace_metadata(plan)
        try:
            playing = Player(session, venue).play(start)
            yield from self.runnable(source, playing)
        finally:
            session.is_over = True
        run = yield from blocking(
            self.close_thread, origin, session, (lambda own: source.run.trust or own) if kept else None
        )
        if isinstance(session.ending, ReplayError):
            session.ending.run = run
        if isinstance(session.ending, Exception) and not isinstance(session.ending, Stop):
            raise session.ending
        return run

    def _open_thread(self, origin: ReplayOf) -> None:
        self.store.adopt(origin.thread_id, origin.base_thread_id)
        self.store.put_document("replay", origin.thread_id, origin.thread_id, origin.model_dump(mode="json"))
        self.store.audit(
            "replay", origin.base_thread_id, {"thread_id": origin.thread_id, "branch_id": origin.branch_id}
        )

    def close_thread(self, origin: ReplayOf, session: Session, revise: Callable[[Trust], Trust] | None = None) -> Run:
        """Write out what a replay has recorded, and how far it can be trusted."""
        thread_id = origin.thread_id
        self.store.flush(thread_id)
        state = snapshot_of(self.graph, thread_id)
        lineage = {"base_thread_id": origin.base_thread_id, "branch_id": origin.branch_id}
        head = state.config["configurable"].get("checkpoint_id")
        run = build_run(session.own, thread_id, lambda: state.values, checkpoint_id=head, **lineage)
        trust = revise(session.trust(run)) if revise else session.trust(run)
        closed = origin.model_copy(update={"trust": trust})
        self.store.put_document("replay", thread_id, thread_id, closed.model_dump(mode="json"))
        return run.model_copy(update={"trust": trust})
