"""Rollouts: replays in memory, which start from copies of the state at their fork point."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from langgraph_multiverse.errors import DivergenceError, ReplayError, UsageError
from langgraph_multiverse.exports.untrusted import require_given
from langgraph_multiverse.history.branches import (
    At,
    Given,
    PolicyLike,
    as_policy,
    parse_all,
)
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.interventions.bound import Aim
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import MemorySink
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.invoker import Venue
from langgraph_multiverse.replay.savers import Scratch
from langgraph_multiverse.replay.starts import Start, first_feed, start_before, start_within
from langgraph_multiverse.replay.state import Meter, Plan, Session, Stop
from langgraph_multiverse.replay.tracing import trace_metadata
from langgraph_multiverse.replay.turns import Player
from langgraph_multiverse.sync_async import Work, blocking

MAX_STARTS = 200
"""How many copies of the state a stage keeps. A rollout between two runs the kept steps again, from the record."""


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


def open_stage(engine: Engine, run: RunLike, policy: PolicyLike = None) -> Work[Stage]:
    """Raises unless the run replays as it was recorded."""
    given = as_policy(policy)
    plan = yield from blocking(engine.plan_replay, run, given.overridden_by(ReplayPolicy(models="recorded")))
    stage = Stage(engine, plan, engine.policy.overridden_by(ReplayPolicy(models="resample")).overridden_by(given))
    require_given(engine, stage.run, stage.policy, (), engine.graph)
    yield from stage.rehearse()
    return stage
