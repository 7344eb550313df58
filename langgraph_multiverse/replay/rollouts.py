"""Rollouts: replays in memory, which start from copies of the state at their fork point."""

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.errors import DivergenceError, ReplayError, SandboxError, UsageError
from langgraph_multiverse.exports.untrusted import require_given
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import (
    At,
    Given,
    PolicyLike,
    as_policy,
    bind_all,
    fork,
    fork_point_at,
    parse_all,
)
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import MemorySink
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls.chain import policy_responders
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.graph.savers import Scratch
from langgraph_multiverse.replay.plan import Meter, Plan
from langgraph_multiverse.replay.runner import run_replay
from langgraph_multiverse.replay.sandbox import OpenSandbox, SetUpError, in_sandbox
from langgraph_multiverse.replay.starts import Start, first_turn, start_before, start_within
from langgraph_multiverse.replay.state.one_decision import Decided
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.turns.recorded import RecordedTurns
from langgraph_multiverse.sync_async import Work, blocking

T = TypeVar("T")
Inspect = Callable[[Run, Any], Work[T]]
"""Is shown a finished replay and its sandbox's `world`, while that is still open."""

MAX_STARTS = 200
"""How many copies of the state a runner keeps. A rollout between two runs the kept steps again, from the record."""


class RolloutRunner:
    """A run that is known to replay, from which rollouts start at any step without paying for those before it.

    `rehearse` replays the run once, which proves that today's code repeats it, and copies the graph's state between
    supersteps on the way. A rollout starts from the last copy before its fork point, on a checkpointer in memory, so it
    writes no thread and many can run at once. `keep` stores one afterwards, by replaying its own record.
    """

    def __init__(self, engine: Engine, plan: Plan, policy: ReplayPolicy) -> None:
        self.engine = engine
        self.strict_plan = plan
        self.base_run = plan.base_run
        self.run = plan.base_run.run
        self.policy = policy
        self.starts: dict[int, Start] = {}
        """By the index of the step that they come just before."""
        self.served_nodes: tuple[str, ...] = ()
        """Those that the rehearsal served whole."""
        self._indices = [0]
        self._bindings: dict[Any, tuple[list[BoundIntervention], ForkPoint]] = {}

    def start_from_input(self) -> Work[None]:
        """Enough for rollouts, each of which then runs its kept steps again. It does not check that the run replays."""
        base_run = self.base_run
        self.starts[0] = yield from blocking(start_before, base_run, base_run.tree.turns[0], self.engine.graph.channels)

    def rehearse(self, inspect: Inspect[T], *, keeps_starts: bool = True) -> Work[T]:
        """Replay the whole run once, and keep copies of its state. It raises unless the run replays as recorded.

        Each copy holds the whole conversation so far, so where no rollout follows, `keeps_starts=False` saves them.
        """
        yield from self.start_from_input()
        base_run = self.base_run
        stride = len(self.run.steps) // MAX_STARTS + 1

        def keep_start(replay: ReplayState, loop: Loop) -> None:
            turn, own = replay.invocation.recorded, replay.tree.turns[-1].root
            number = own.number_of(loop.superstep)
            layer = turn.root.layers.get(number) if turn and number > own.depth else None
            if turn and layer and not base_run.has_stateful_subgraph:
                index = min(attempts[0].index for attempts in layer.values())
                if index >= next(reversed(self.starts)) + stride and (start := start_within(replay, loop, turn)):
                    self.starts[index] = start

        def check(replay: ReplayState, replayed: Run) -> Work[T]:
            replay.raise_ending(replayed)
            if replay.notes.undecided:
                raise SetUpError(replay.notes.undecided)
            if not (replayed.trust and replayed.trust.faithful):
                raise DivergenceError(error_messages.unfaithful(self.run, replayed), replayed)
            self._indices, self.served_nodes = sorted(self.starts), tuple(replay.notes.served_nodes)
            return inspect(self.run, _world(replay))

        plan = dataclasses.replace(self.strict_plan, is_rollout=True)
        return (yield from self._play(plan, check, traced=False, on_superstep=keep_start if keeps_starts else None))

    def _play(self, plan: Plan, finish: Callable[[ReplayState, Run], Work[T]], **changes: Any) -> Work[T]:
        """Carry out a plan in memory, from the nearest start. `finish` is called before the sandbox closes."""
        thread_id = self.run.thread_id

        def play(sandbox: OpenSandbox | None) -> Work[T]:
            own = dataclasses.replace(plan, sandbox=sandbox)
            start = self.starts[self._indices[bisect_right(self._indices, own.latest_start) - 1]]
            target = self.engine.target(
                thread_id, self.run, saver=Scratch(self.engine.saver), sink=MemorySink(), **changes
            )
            done = yield from run_replay(own, start, target, policy_responders(own), RecordedTurns(own, start))
            run = build_run(done.replay.tree, thread_id, done.values(), base_thread_id=thread_id)
            return (yield from finish(done.replay, run.with_trust(done.replay.trust(run))))

        return in_sandbox(plan.policy.sandbox, self.run, play)

    def _bind(self, interventions: tuple[Intervention, ...], at: At) -> tuple[list[BoundIntervention], ForkPoint]:
        """Resolve interventions against the run, once for all the rollouts that have them."""
        fork_point = fork_point_at(self.base_run, at)
        key = interventions, fork_point and fork_point.order
        if key not in self._bindings:
            self._bindings[key] = bind_all(self.base_run, interventions, fork_point, whole=True)
        return self._bindings[key]

    def fork_point(self, interventions: Iterable[Given], at: At = None) -> int:
        """The index of the step at which these would fork. It raises unless each matches something from `at` on."""
        return self._bind(parse_all(interventions), at)[1].index

    def rollout(self, interventions: Iterable[Given] = (), **options: Any) -> Work[Run]:
        """Draw one rollout, with the options of `inspected_rollout`."""
        return self.inspected_rollout(just_the_run, interventions, **options)

    def inspected_rollout(
        self,
        inspect: Inspect[T],
        interventions: Iterable[Given] = (),
        *,
        at: At = None,
        policy: PolicyLike = None,
        meter: Meter | None = None,
        trace: bool = False,
        until: int | None = None,
    ) -> Work[T]:
        """Draw one rollout, and give what `inspect` makes of it while its sandbox is open.

        With `until`, it ends after that step, and then counts as completed.
        """
        own = parse_all(interventions)
        bindings, fork_point = self._bind(own, at)
        stated = self.policy if policy is None else self.policy.overridden_by(as_policy(policy))
        bindings = [*self.strict_plan.bindings, *bindings]
        plan = self.engine.plan(self.base_run, stated, fork_point, bindings, meter=meter, is_rollout=True, until=until)

        def finish(replay: ReplayState, run: Run) -> Work[T]:
            if isinstance(replay.ending, UsageError | SandboxError):
                replay.raise_ending(run)
            run.tree.notes["rollout"] = own, fork_point, stated
            if isinstance(replay.ending, Decided):
                run = run.model_copy(update={"status": "completed", "error": None})
            return inspect(run, _world(replay))

        return self._play(plan, finish, traced=trace)

    def keep(self, rolled: Run, name: str | None = None, branch: Branch | None = None) -> Work[Run | None]:
        """Store a rollout as a replay of a branch, new unless one is given. It makes no live call.

        None if its sandbox cannot be set up again.
        """
        engine = self.engine
        own, fork_point, policy = rolled.tree.notes["rollout"]
        if branch is None:
            at = fork_point.call_id or fork_point.index
            branch = yield from blocking(
                fork, engine.history, self.run, own, at=at, name=name or "rollout", policy=policy
            )
        shaping = (*self.strict_plan.bindings, *self._bind(own, branch.call or branch.step)[0])
        bindings = [binding.for_replay(inherited=True) for binding in shaping]
        base_run = BaseRun(engine.history, rolled)
        # A rollout's own turns have no stored checkpoints, but those before its fork point are the base run's.
        first = first_turn(self.base_run, fork_point.index)
        plan = engine.plan(
            base_run,
            ReplayPolicy(models="recorded", sandbox=policy.sandbox),
            ForkPoint(rolled.tree, first.index),
            bindings,
            branch_id=branch.id,
            strict=True,
            keeps_sources=True,
            kept_from=self.run,
        )
        try:
            return (yield from engine.play_stored(plan))
        except SetUpError:
            return None
        except ReplayError as error:
            partial_run: Run = error.run
            return partial_run


def new_runner(engine: Engine, run: RunLike, policy: PolicyLike = None) -> Work[RolloutRunner]:
    """A runner that has yet to `rehearse`. Its rollouts resample models, unless `policy` says otherwise."""
    given = as_policy(policy)
    plan = yield from blocking(engine.plan_replay, run, given.overridden_by(ReplayPolicy(models="recorded")))
    runner = RolloutRunner(
        engine, plan, engine.policy.overridden_by(ReplayPolicy(models="resample")).overridden_by(given)
    )
    require_given(engine.history, runner.run, runner.policy, (), engine.graph)
    return runner


def open_runner(engine: Engine, run: RunLike, policy: PolicyLike = None) -> Work[RolloutRunner]:
    """A runner that has rehearsed. It raises unless the run replays as it was recorded."""
    runner = yield from new_runner(engine, run, policy)
    yield from runner.rehearse(just_the_run)
    return runner


def require_replay(engine: Engine, run: RunLike, policy: PolicyLike = None) -> Work[tuple[str, ...]]:
    """Raise unless the run replays as it was recorded. Returns the nodes that the replay served whole."""
    runner = yield from new_runner(engine, run, policy)
    yield from runner.rehearse(just_the_run, keeps_starts=False)
    return runner.served_nodes


def just_the_run(run: Run, world: object) -> Work[Run]:
    """The `Inspect` that looks at nothing."""
    yield from ()
    return run


def _world(replay: ReplayState) -> Any:
    return replay.plan.sandbox.given.world if replay.plan.sandbox else None
