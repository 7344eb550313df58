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
from langgraph_multiverse.history.base_run import Source
from langgraph_multiverse.history.runs import ReplayOf, RunLike
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.journal.merkle import exact_input, thaw
from langgraph_multiverse.journal.requests import plain_request
from langgraph_multiverse.journal.sinks import JournalSink
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.journal.tree import Tape, TapeCall, TapeStep
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.invoker import Venue
from langgraph_multiverse.replay.matcher import Record
from langgraph_multiverse.replay.state import Plan, Session, Stop
from langgraph_multiverse.replay.tracing import trace_metadata
from langgraph_multiverse.replay.turns import Player
from langgraph_multiverse.sync_async import Work, blocking

_CHANCE = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d\d:\d\d:\d\d\.\d{3,}|\b1\d{9}\.\d{3,}")
"""A uuid, or a time so exact that only a clock gives it."""


class _Leftovers(Record):
    """What the steps that no checkpoint holds had got done, by the task that did it."""

    def __init__(self, source: Source, last_saved: int) -> None:
        super().__init__(source, Cut(source.tape, 0))
        self.tasks: dict[tuple[Any, ...], list[TapeStep]] = {}
        for layer in source.tape.feeds[-1].root.ordered_layers():
            for attempt in (step for attempts in layer for step in attempts if step.start.superstep > last_saved):
                for step in attempt.walk():
                    self.tasks.setdefault(_task(step), []).extend([step, *reversed(step.leftovers)])

    def counterpart(self, step: TapeStep) -> TapeStep | None:
        return max(self.tasks.get(_task(step), ()), key=lambda earlier: len(earlier.draws), default=None)

    def find(self, frame: Any, step: TapeStep, hint: TapeCall | None) -> TapeCall | None:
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
            session = frame.recorder.session
            session.block(frame.name, messages.resumed_otherwise(session.where(step), frame.name, now, then))
        return None


def _is_finished(call: TapeCall) -> bool:
    return not call.entry.error and "questions" not in (call.entry.extra or {})


def _has_no_lost_calls(call: TapeCall) -> bool:
    """Whether no call that began before it in its step can have been under way at the crash, and so left no entry."""
    steps = [step for top in call.step.feed.root.walk() for step in (top, *top.leftovers)]
    entries: list[Any] = [entry for step in steps for entry in (step.start, *(each.entry for each in step.calls))]
    known = {entry.id for entry in entries if entry.turn == call.entry.turn}
    return known.issuperset(range(call.step.start.id, call.entry.id))


def _task(step: TapeStep) -> tuple[Any, ...]:
    """The same for each attempt at a task. An address is not: a resumed subgraph counts only what runs again."""
    start = step.start
    call, _, invocation = start.scope.rpartition("/")
    if start.ns and not call:
        invocation = str(subgraph_number(start.ns))
    return step.outer and _task(step.outer), call, invocation, start.superstep, start.node, tuple(start.indices)


class _Resuming(Session):
    is_real = True


def resume(engine: Engine, given: RunLike) -> Work[Run]:
    thread_id = yield from blocking(engine.thread_id_of, given)
    run = yield from blocking(engine.run, thread_id)
    if run.base_thread_id is not None:
        raise UsageError(f"{thread_id!r} is a replay. Go on in it with mv.graph, or replay its branch again.")
    state = yield from blocking(snapshot_of, engine.graph, thread_id)
    feed, head = run.tape.feeds[-1], state.config["configurable"].get("checkpoint_id")
    if run.status == "completed":
        return run
    if run.status == "interrupted" and state.interrupts:
        raise UsageError(
            f"Run {thread_id!r} is waiting for an answer, and has not crashed. "
            "Give it one: mv.graph.invoke(Command(resume=...), config)."
        )
    fed = None
    if head == feed.start.checkpoint_id and (feed.start.kind == "input" or state.interrupts):
        # It was cut off before its input reached a checkpoint.
        fed = exact_input(feed.start)
        if answers := feed.start.answers:
            by_id = {id: answer.thaw() for id, answer, *_ in answers}
            fed = dataclasses.replace(fed, resume=by_id.get(None, by_id))
    source = engine.source(run)
    plan = Plan(
        source,
        ReplayPolicy(),
        Cut(source.tape, 0),
        virtual_time=engine.virtual_time or feed.start.virtual_time,
    )
    session = _Resuming(engine.with_clock(plan), JournalSink(engine.store, thread_id), run.tape.entries)
    session.record = _Leftovers(source, (state.metadata or {}).get("step", -2))
    session.dealer.stop()
    player = Player(session, Venue(engine.graph, engine.saver, thread_id, engine.context))
    player.head = head
    yield from blocking(engine.store.audit, "resume", thread_id, {})
    try:
        yield from engine.runnable(source, player.turn(fed, thaw(feed.starts[-1].settings)))
    finally:
        session.is_over = True
    resumed = yield from blocking(engine.run, thread_id)
    if isinstance(session.ending, ReplayError):
        session.ending.run = resumed
    if session.ending is not None:
        raise session.ending
    return resumed


def converse(
    engine: Engine, origin: ReplayOf, fed: Any, config: Mapping[str, Any], options: dict[str, Any]
) -> Work[None]:
    """One more turn in a replay's thread, under its branch's interventions and policy. Yields the graph's chunks."""
    if config["configurable"].get("checkpoint_id"):
        raise UsageError("A replay's thread goes on from its end only. To go back in it, use mv.fork(run, at=...).")
    run = yield from blocking(engine.run, origin.thread_id)
    plan = yield from blocking(_plan_conversation, engine, run)
    session = Session(plan, JournalSink(engine.store, origin.thread_id), run.tape.entries)
    session.diverged = session.record.acted_otherwise = True
    session.dealer.stop()
    context = options.pop("context", None) or engine.context
    options = {name: value for name, value in options.items() if value is not None}
    player = Player(session, Venue(engine.graph, engine.saver, origin.thread_id, context, stream=options))
    player.venue.metadata, player.head = trace_metadata(plan), run.checkpoint_id
    place = player.next_place()
    try:
        yield from player.turn(edit_written(session.aims, place, fed), settings_of(config), config=config)  # type: ignore[arg-type]
    finally:
        session.is_over = True
    after = yield from blocking(engine.close_thread, origin, session, partial(_continued, run.trust))
    if isinstance(session.ending, ReplayError):
        session.ending.run = after
    if session.ending is not None and not isinstance(session.ending, Stop):
        raise session.ending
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
    source = engine.source(run)
    tape: Tape = source.tape
    branch = engine.branch(run.branch_id) if run.branch_id else None
    policy = engine.policy.overridden_by(branch.policy if branch else None)
    aims = [aim for aim in engine.inherited_aims(run) if aim.is_standing]
    for aim in aims:
        aim.inherited = False
    return engine.plan(source, policy, Cut(tape, tape.length), aims, branch_id=run.branch_id)
