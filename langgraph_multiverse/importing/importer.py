"""Running today's graph on a source's record, into a thread of its own."""

import dataclasses
from functools import partial

from langgraph_multiverse.advice import Advice
from langgraph_multiverse.errors import DivergenceError, MultiverseError, ReplayError, UsageError
from langgraph_multiverse.history.runs import ORIGIN, REPLAY_MARK
from langgraph_multiverse.importing.differences import differences, side_call
from langgraph_multiverse.importing.in_order import InOrder, matcher_of, where
from langgraph_multiverse.importing.matching import OrderMatcher
from langgraph_multiverse.importing.source import Source, SourceRecord
from langgraph_multiverse.importing.turns import SourceTurns
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import AdoptingSink
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.records.origin import Difference, Origin
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.calls.memory_store import MemoryStore
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.runner import run_replay
from langgraph_multiverse.replay.starts import Start, start_before
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.sync_async import Work, blocking

_WAYS_OUT = {
    "messages": "A list of messages holds only the calls that left a message. A trace or a recording holds them all.",
    "checkpoints": "Checkpoints hold only the calls that left a message. A trace or a recording holds them all.",
    "langsmith": "A trace holds no store reads and no untraced calls, nor any call that the code has gained since.",
    "run": "Nothing is live in a rebase. Fork the run instead, or check out code that makes no such call.",
}
"""For each kind of source, what to say when it cannot answer a call."""


def import_source(engine: Engine, source: Source, thread_id: str | None = None) -> Work[Run]:
    """The source as a run. One that was imported before is not imported again."""
    return (yield from import_once(engine, source, thread_id))[0]


def import_once(engine: Engine, source: Source, thread_id: str | None = None) -> Work[tuple[Run, bool]]:
    """The source as a run, and False if it was imported before."""
    record = yield from blocking(source.read, engine.history)
    chosen, is_there = yield from blocking(_thread_for, engine, record, thread_id)
    if is_there:
        return (yield from blocking(engine.history.run, chosen)), False
    return (yield from record_anew(engine, record, chosen)), True


def _thread_for(engine: Engine, record: SourceRecord, given: str | None) -> tuple[str, bool]:
    """The thread's id, and whether it holds this source already. No other thread is ever written over."""
    own = record.base_run.run.thread_id.replace(REPLAY_MARK, "-")
    if given is not None and (not given or REPLAY_MARK in given):
        raise UsageError(f"{given!r} cannot be a thread's id: it is empty, or has the {REPLAY_MARK!r} of a replay's.")
    for thread_id in [given] if given else [own, f"{own}@{record.digest[:8]}"]:
        origin = engine.history.origin(thread_id)
        if engine.store.thread(thread_id) is None or (origin and not origin.is_whole):
            return thread_id, False
        if origin and origin.digest == record.digest:
            return thread_id, True
    raise UsageError(f"Thread {thread_id!r} holds another run. Give the import another thread id, or delete that one.")


def record_anew(engine: Engine, record: SourceRecord, thread_id: str, context: object = None) -> Work[Run]:
    """Run today's graph on a record, into this thread. `context` takes the place of the engine's.

    Nothing is left of an attempt that fails.
    """
    release = yield from blocking(engine.store.lease_alone, thread_id)
    if release is None:
        raise UsageError(f"Thread {thread_id!r} is being written by another process. Wait for that to end.")
    try:
        shown = record.base_run.visible_thread_id
        name = record.base_run.run.thread_id
        origin = Origin(kind=record.kind, name=name, digest=record.digest, shown_thread_id=shown)
        if not (yield from blocking(_open_thread, engine, thread_id, origin)):
            return (yield from blocking(engine.history.run, thread_id))
        try:
            return (yield from _record(engine, record, thread_id, origin, context))
        except Exception:
            yield from blocking(engine.saver.delete_thread, thread_id)
            raise
    finally:
        release()


def _open_thread(engine: Engine, thread_id: str, origin: Origin) -> bool:
    """Create the import's thread. False if another process has imported the same since the thread was chosen."""
    if engine.store.thread(thread_id):
        earlier = engine.history.origin(thread_id)
        if earlier is None or (earlier.is_whole and earlier.digest != origin.digest):
            raise UsageError(f"Thread {thread_id!r} holds another run. Give the import another thread id.")
        if earlier.is_whole:
            return False
        engine.saver.delete_thread(thread_id)
    engine.store.put_document(ORIGIN, thread_id, thread_id, origin.model_dump(mode="json"), create=True)
    if origin.kind == "run":
        engine.store.adopt(thread_id, origin.name)  # It is a copy, which must not outlive a deleted conversation.
    return True


def _record(engine: Engine, record: SourceRecord, thread_id: str, origin: Origin, context: object) -> Work[Run]:
    """Replay the record in order, with no live call."""
    base_run = record.base_run
    target = engine.target(thread_id, base_run.run, sink=AdoptingSink(engine.store, thread_id), traced=False)
    target = target if context is None else dataclasses.replace(target, context=context)
    graphs = [target.graph, *(subgraph for _, subgraph in target.graph.get_subgraphs(recurse=True))]
    nodes = {name for graph in graphs for name in getattr(graph, "nodes", ())}
    policy = ReplayPolicy(models="recorded", user="recorded", human=engine.policy.human)
    matcher = partial(OrderMatcher, nodes=nodes, is_inferred=record.is_inferred)
    plan = yield from blocking(
        engine.plan, base_run, policy, ForkPoint(base_run.tree, 0), [], strict=True, keeps_times=True, matcher=matcher
    )
    start: Start = yield from blocking(start_before, base_run, base_run.tree.turns[0], engine.graph.channels)
    responder, turns = InOrder(record), SourceTurns(record)
    done = yield from run_replay(plan, start, target, [responder, MemoryStore()], turns)
    return (yield from blocking(_close_thread, engine, record, thread_id, origin, done.replay, responder, turns))


def _close_thread(
    engine: Engine,
    record: SourceRecord,
    thread_id: str,
    origin: Origin,
    replay: ReplayState,
    responder: InOrder,
    turns: SourceTurns,
) -> Run:
    """Store how the run differs from its source, which marks the import as whole. It raises if the replay failed."""
    engine.store.flush(thread_id)
    if isinstance(replay.ending, MultiverseError):
        raise _failure(record, responder, replay.ending)
    state = snapshot_of(engine.graph, thread_id)
    head = state.config["configurable"].get("checkpoint_id")
    run = build_run(replay.tree, thread_id, lambda: state.values, checkpoint_id=head)
    found = [*differences(record, run, matcher_of(replay), responder.pairings), *turns.notes]
    if (found or replay.ending) and side_call(record, responder.pairings):
        raise _failure(record, responder, DivergenceError(""))
    if replay.ending and not any(note.kind == "lacking" for note in record.notes):
        found.append(Difference(kind="lacking", summary=str(replay.ending), steps=(len(run.steps) - 1,)))
    for step in responder.failed_as_source:
        summary = f"Step {step.index} failed in the source, which does not say where. Its call was given that error."
        found.append(Difference(kind="lacking", summary=summary, steps=(step.index,)))
    origin = origin.model_copy(update={"differences": (*found, *record.notes), "is_whole": True})
    engine.store.put_document(ORIGIN, thread_id, thread_id, origin.model_dump(mode="json"))
    engine.store.audit("rebase" if record.kind == "run" else "import", thread_id, {"kind": record.kind})
    return run.with_origin(origin)


def _failure(record: SourceRecord, responder: InOrder, error: MultiverseError) -> MultiverseError:
    """A replay's error, worded as the import's, with the way out for this kind of source."""
    if not isinstance(error, ReplayError):
        return error
    problem: str = error.advice
    if step := side_call(record, responder.pairings):
        problem = f"{where(step)} made a model call whose answer is no message, so {record.name} lacks it."
    verb = "rebased" if record.kind == "run" else "imported"
    opening = f"{record.name[:1].upper()}{record.name[1:]} cannot be {verb}. "
    return type(error)(Advice(opening, problem, f"\n{_WAYS_OUT[record.kind]}"))
