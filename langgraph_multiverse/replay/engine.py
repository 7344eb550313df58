"""Running a graph against the record: stored replays, and rollouts in memory."""

import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from langgraph.pregel import Pregel

from langgraph_multiverse import internals
from langgraph_multiverse.capture import virtual_time as real_clock_patch
from langgraph_multiverse.capture.merkle import build_run
from langgraph_multiverse.capture.sinks import AdoptingSink, JournalSink, MemorySink
from langgraph_multiverse.capture.state import snapshot_of
from langgraph_multiverse.errors import DivergenceError, NotFoundError, ReplayError, UsageError
from langgraph_multiverse.interventions.aim import Aim
from langgraph_multiverse.interventions.cut import Cut
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.disarming import blaming_the_file, require_given
from langgraph_multiverse.replay.forks import (
    At,
    Forks,
    Given,
    PolicyLike,
    as_policy,
    parse_all,
    require_in_process,
)
from langgraph_multiverse.replay.history import REPLAY_MARK, ReplayOf, RunLike, last_turn
from langgraph_multiverse.replay.invoker import Venue
from langgraph_multiverse.replay.player import Player
from langgraph_multiverse.replay.session import Meter, Plan, Session, Stop
from langgraph_multiverse.replay.source import Source
from langgraph_multiverse.replay.starts import Start, first_feed, start_before, start_within
from langgraph_multiverse.replay.threads import Scratch
from langgraph_multiverse.replay.tracing import trace_metadata
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.twins import Work, blocking, on_a_loop

__all__ = ["Engine", "Meter", "Stage", "Stop"]

T = TypeVar("T")

MAX_STARTS = 200
"""How many copies of the state a stage keeps. A rollout between two runs the kept steps again, from the record."""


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
        super().__init__(internals.saver_of(graph))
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
        return any(map(internals.lacks_sync_form, parts))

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

    def stage(self, run: RunLike, policy: PolicyLike = None) -> Work["Stage"]:
        plan = yield from blocking(
            self.plan_replay, run, as_policy(policy).overridden_by(ReplayPolicy(models="recorded"))
        )
        stage = Stage(
            self,
            plan,
            self.policy.overridden_by(ReplayPolicy(models="resample")).overridden_by(as_policy(policy)),
        )
        require_given(self, stage.run, stage.policy, (), self.graph)
        yield from stage.rehearse()
        return stage


class Stage:
    """A run that is known to replay, from which rollouts start at any step without paying for those before it."""

    def __init__(self, engine: Engine, plan: Plan, policy: ReplayPolicy) -> None:
        self.engine = engine
        self.strict_plan = plan
        self.source = plan.source
        self.run = plan.source.run
        self.policy = policy
        self.starts: dict[int, Start] = {}
        """By the index of the step that they come just before."""
        self._indices: list[int] = []
        self._aims: dict[Any, tuple[list[Aim], Cut]] = {}

    def rehearse(self) -> Work[None]:
        source, engine = self.source, self.engine
        first = yield from blocking(start_before, source, source.tape.feeds[0], engine.graph.channels)
        self.starts[0] = first
        session = Session(self.strict_plan, MemorySink())
        player = self._player(session, trace=False)
        stride = len(self.run.steps) // MAX_STARTS + 1

        def keep_start(loop: Any) -> None:
            feed = session.feed
            number = session.own.feeds[-1].root.number_of(loop.step)
            layer = feed.root.layers.get(number) if feed and number > session.own.feeds[-1].root.depth else None
            if feed and layer and not source.has_stateful_subgraph:
                index = min(attempts[0].index for attempts in layer.values())
                due = index >= next(reversed(self.starts)) + stride
                if due and (start := start_within(loop, feed, tuple(session.own.entries), player.carried_on)):
                    self.starts[index] = start

        session.on_superstep = keep_start
        replayed = yield from self._play(player, first)
        if isinstance(session.ending, Exception) and not isinstance(session.ending, Stop):
            if isinstance(session.ending, ReplayError):
                session.ending.run = replayed
            raise session.ending
        if replayed.root_hash != self.run.root_hash:
            raise DivergenceError(messages.unfaithful(self.run, replayed), replayed)
        self._indices = sorted(self.starts)

    def _player(self, session: Session, *, trace: bool) -> Player:
        engine = self.engine
        venue = Venue(
            engine.graph,
            Scratch(engine.saver),
            self.run.thread_id,
            engine.context,
            in_memory=True,
            traced=trace,
        )
        venue.metadata = trace_metadata(session.plan) if trace else {}
        return Player(session, venue)

    def _play(self, player: Player, start: Start) -> Work[Run]:
        session = player.session
        try:
            yield from self.engine.runnable(session.source, player.play(start))
        finally:
            session.is_over = True
        run = build_run(session.own, self.run.thread_id, player.final_values(), base_thread_id=self.run.thread_id)
        return run.model_copy(update={"trust": session.trust(run)})

    def _aim(self, interventions: tuple[Intervention, ...], at: At) -> tuple[list[Aim], Cut]:
        cut = self.engine.cut_at(self.source, at)
        key = interventions, cut and cut.order
        if key not in self._aims:
            self._aims[key] = self.engine.aim(self.source, interventions, cut, whole=True)
        return self._aims[key]

    def fork_point(self, interventions: Iterable[Given]) -> int:
        return self._aim(parse_all(interventions), None)[1].index

    def rollout(
        self,
        interventions: Iterable[Given] = (),
        *,
        at: At = None,
        policy: PolicyLike = None,
        meter: Meter | None = None,
        trace: bool = False,
    ) -> Work[Run]:
        own = parse_all(interventions)
        aims, cut = self._aim(own, at)
        stated = self.policy if policy is None else self.policy.overridden_by(as_policy(policy))
        plan = self.engine.plan(self.source, stated, cut, [*self.strict_plan.aims, *aims], meter=meter)
        start = self.starts[self._indices[bisect_right(self._indices, cut.index) - 1]]
        session = Session(plan, MemorySink(), start.entries)
        run = yield from self._play(self._player(session, trace=trace), start)
        if isinstance(session.ending, UsageError):
            raise session.ending
        run.tape.notes["rollout"] = own, cut, stated
        return run

    def keep(self, rolled: Run, name: str | None = None, branch: Branch | None = None) -> Work[Run]:
        """Store a rollout as a replay of a branch, new unless one is given. It makes no live call."""
        engine = self.engine
        own, cut, policy = rolled.tape.notes["rollout"]
        if branch is None:
            at = cut.call_id or cut.index
            branch = yield from blocking(engine.fork, self.run, own, at=at, name=name or "rollout", policy=policy)
        aims = [
            aim.for_replay(inherited=True)
            for aim in (*self.strict_plan.aims, *self._aim(own, branch.call or branch.step)[0])
        ]
        source = engine.source(rolled)
        # A rollout's own turns have no stored checkpoints, but those before its fork point are the base run's.
        first = first_feed(self.source, cut.index)
        plan = engine.plan(
            source,
            ReplayPolicy(models="recorded"),
            Cut(rolled.tape, first.index),
            aims,
            branch_id=branch.id,
            strict=True,
            keeps_sources=True,
        )
        try:
            return (yield from engine.play_stored(plan, base=self.run))
        except ReplayError as error:
            partial_run: Run = error.run
            return partial_run
