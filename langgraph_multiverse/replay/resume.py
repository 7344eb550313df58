"""Going on with a thread: a crashed run for real, or a conversation in a replay's thread."""

import dataclasses
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph_multiverse.capture.live import settings_of
from langgraph_multiverse.compat.graphs import subgraph_number
from langgraph_multiverse.errors import ReplayError, UsageError
from langgraph_multiverse.hashing import canonical
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import inherited_bindings
from langgraph_multiverse.history.runs import ReplayOf, RunLike
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.journal.merkle import exact_input, thaw
from langgraph_multiverse.journal.requests import plain_request
from langgraph_multiverse.journal.sinks import JournalSink
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.invoker import GraphTarget
from langgraph_multiverse.replay.matcher import CallMatcher
from langgraph_multiverse.replay.state import Plan, ReplayState, Stop
from langgraph_multiverse.replay.tracing import trace_metadata
from langgraph_multiverse.replay.turns import Player
from langgraph_multiverse.sync_async import Work, blocking

_CHANCE = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d\d:\d\d:\d\d\.\d{3,}|\b1\d{9}\.\d{3,}")
"""A uuid, or a time so exact that only a clock gives it."""


class _Leftovers(CallMatcher):
    """What the steps that no checkpoint holds had got done, by the task that did it."""

    def __init__(self, base_run: BaseRun, last_saved: int) -> None:
        super().__init__(base_run, ForkPoint(base_run.tree, 0))
        self.tasks: dict[tuple[Any, ...], list[TreeStep]] = {}
        for layer in base_run.tree.turns[-1].root.ordered_layers():
            for attempt in (step for attempts in layer for step in attempts if step.start.superstep > last_saved):
                for step in attempt.walk():
                    self.tasks.setdefault(_task(step), []).extend([step, *reversed(step.leftovers)])

    def counterpart(self, step: TreeStep) -> TreeStep | None:
        return max(self.tasks.get(_task(step), ()), key=lambda earlier: len(earlier.draws), default=None)

    def find(self, frame: Any, step: TreeStep, hint: TreeCall | None) -> TreeCall | None:
        calls = [call for earlier in self.tasks.get(_task(step), ()) for call in earlier.calls]
        if same := [call for call in calls if call.label == frame.label]:
            return next(filter(_is_finished, same), None)
        # The node's own code runs again, and may put a new time or id in a request that it has made already.
        if hint is None or hint in self.used or not _is_finished(hint) or not _has_no_lost_calls(hint):
            return None
        then, now = plain_request(hint.entry), plain_request(hint.entry._replace(request=frame.request))
        if _CHANCE.sub("", str(canonical(then))) == _CHANCE.sub("", str(canonical(now))):
            frame.take_request_of(hint.entry)
            return hint
        if frame.kind in ("tool", "effect"):
            replay = frame.recorder.replay
            replay.block(frame.name, messages.resumed_otherwise(replay.where(step), frame.name, now, then))
        return None


def _is_finished(call: TreeCall) -> bool:
    return not call.entry.error and "questions" not in (call.entry.extra or {})


def _has_no_lost_calls(call: TreeCall) -> bool:
    """Whether no call that began before it in its step can have been under way at the crash, and so left no entry."""
    steps = [step for top in call.step.turn.root.walk() for step in (top, *top.leftovers)]
    entries: list[Any] = [entry for step in steps for entry in (step.start, *(each.entry for each in step.calls))]
    known = {entry.id for entry in entries if entry.turn == call.entry.turn}
    return known.issuperset(range(call.step.start.id, call.entry.id))


def _task(step: TreeStep) -> tuple[Any, ...]:
    """The same for each attempt at a task. An address is not: a resumed subgraph counts only what runs again."""
    start = step.start
    call, _, invocation = start.scope.rpartition("/")
    if start.ns and not call:
        invocation = str(subgraph_number(start.ns))
    return step.outer and _task(step.outer), call, invocation, start.superstep, start.node, tuple(start.indices)


class _Resuming(ReplayState):
    is_real = True


def resume(engine: Engine, given: RunLike) -> Work[Run]:
    thread_id = yield from blocking(engine.history.thread_id_of, given)
    run = yield from blocking(engine.history.run, thread_id)
    if run.base_thread_id is not None:
        raise UsageError(f"{thread_id!r} is a replay. Go on in it with mv.graph, or replay its branch again.")
    state = yield from blocking(snapshot_of, engine.graph, thread_id)
    turn, head = run.tree.turns[-1], state.config["configurable"].get("checkpoint_id")
    if run.status == "completed":
        return run
    if run.status == "interrupted" and state.interrupts:
        raise UsageError(
            f"Run {thread_id!r} is waiting for an answer, and has not crashed. "
            "Give it one: mv.graph.invoke(Command(resume=...), config)."
        )
    fed = None
    if head == turn.start.checkpoint_id and (turn.start.kind == "input" or state.interrupts):
        # It was cut off before its input reached a checkpoint.
        fed = exact_input(turn.start)
        if answers := turn.start.answers:
            by_id = {id: answer.thaw() for id, answer, *_ in answers}
            fed = dataclasses.replace(fed, resume=by_id.get(None, by_id))
    base_run = BaseRun(engine.history, run)
    plan = Plan(
        base_run,
        ReplayPolicy(),
        ForkPoint(base_run.tree, 0),
        virtual_time=engine.virtual_time or turn.start.virtual_time,
    )
    replay = _Resuming(engine.with_clock(plan), JournalSink(engine.store, thread_id), run.tree.entries)
    replay.matcher = _Leftovers(base_run, (state.metadata or {}).get("step", -2))
    replay.id_assigner.stop()
    player = Player(replay, GraphTarget(engine.graph, engine.saver, thread_id, engine.context))
    player.head = head
    yield from blocking(engine.store.audit, "resume", thread_id, {})
    try:
        yield from engine.runnable(base_run, player.turn(fed, thaw(turn.starts[-1].settings)))
    finally:
        replay.is_over = True
    resumed = yield from blocking(engine.history.run, thread_id)
    if isinstance(replay.ending, ReplayError):
        replay.ending.run = resumed
    if replay.ending is not None:
        raise replay.ending
    return resumed


def converse(
    engine: Engine, origin: ReplayOf, fed: Any, config: Mapping[str, Any], options: dict[str, Any]
) -> Work[None]:
    """One more turn in a replay's thread, under its branch's interventions and policy. Yields the graph's chunks."""
    if config["configurable"].get("checkpoint_id"):
        raise UsageError("A replay's thread goes on from its end only. To go back in it, use mv.fork(run, at=...).")
    run = yield from blocking(engine.history.run, origin.thread_id)
    plan = yield from blocking(_plan_conversation, engine, run)
    replay = ReplayState(plan, JournalSink(engine.store, origin.thread_id), run.tree.entries)
    replay.diverged = replay.matcher.acted_otherwise = True
    replay.id_assigner.stop()
    context = options.pop("context", None) or engine.context
    options = {name: value for name, value in options.items() if value is not None}
    player = Player(replay, GraphTarget(engine.graph, engine.saver, origin.thread_id, context, stream=options))
    player.target.metadata, player.head = trace_metadata(plan), run.checkpoint_id
    place = player.next_location()
    try:
        yield from player.turn(edit_written(replay.bindings, place, fed), settings_of(config), config=config)  # type: ignore[arg-type]
    finally:
        replay.is_over = True
    after = yield from blocking(engine.close_thread, origin, replay, partial(_continued, run.trust))
    if isinstance(replay.ending, ReplayError):
        replay.ending.run = after
    if replay.ending is not None and not isinstance(replay.ending, Stop):
        raise replay.ending
    if player.error is not None:
        raise player.error


def _continued(before: Trust | None, now: Trust) -> Trust:
    if before is None:
        return now
    added = {name: (*getattr(before, name), *getattr(now, name)) for name in ("served_nodes", "escaped")}
    fired = tuple(sorted({*before.fired, *now.fired}))
    unfired = tuple(position for position in before.unfired if position not in fired)
    late = before.turns_after_divergence
    return now.model_copy(update={**added, "fired": fired, "unfired": unfired, "turns_after_divergence": late})


def _plan_conversation(engine: Engine, run: Run) -> Plan:
    """Its own record is all in the past, so the whole of it is kept and none of it served."""
    base_run = BaseRun(engine.history, run)
    tree: RunTree = base_run.tree
    branch = engine.history.branch(run.branch_id) if run.branch_id else None
    policy = engine.policy.overridden_by(branch.policy if branch else None)
    bindings = [binding for binding in inherited_bindings(engine.history, run) if binding.is_standing]
    for binding in bindings:
        binding.inherited = False
    return engine.plan(base_run, policy, ForkPoint(tree, tree.length), bindings, branch_id=run.branch_id)
