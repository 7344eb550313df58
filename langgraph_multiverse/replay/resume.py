"""Going on, for real, with a run that crashed or failed."""

import dataclasses
from functools import partial
from typing import Any

from langgraph.types import StateSnapshot

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.merkle import exact_input, thaw
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.calls.leftovers import LeftoverMatcher, Leftovers
from langgraph_multiverse.replay.calls.live import Live
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.runner import run_replay
from langgraph_multiverse.replay.starts import start_after
from langgraph_multiverse.replay.state.invocation import TurnInput
from langgraph_multiverse.replay.turns.source import OneTurn
from langgraph_multiverse.sync_async import Work, blocking


def resume(engine: Engine, given: RunLike) -> Work[Run]:
    """The real thread, carried on. Calls that had finished are served, and all others are live."""
    thread_id = yield from blocking(engine.history.thread_id_of, given)
    release = yield from blocking(engine.store.lease_alone, thread_id)
    if release is None:
        raise UsageError(
            f"Run {thread_id!r} is still running, or is being resumed, so a resume would make its calls twice. "
            "Wait for it to end, or end its process first."
        )
    try:
        return (yield from _go_on(engine, thread_id))
    finally:
        release()  # Not in another thread, which a cancelled task could not wait for.


def _go_on(engine: Engine, thread_id: str) -> Work[Run]:
    """Resume a thread whose lease is held."""
    run = yield from blocking(engine.history.stored_run, thread_id)
    if run.base_thread_id is not None:
        raise UsageError(f"{thread_id!r} is a replay. Go on in it with mv.graph, or replay its branch again.")
    state = yield from blocking(snapshot_of, engine.graph, thread_id)
    if run.status == "completed":
        return run
    if run.status == "interrupted" and state.interrupts:
        raise UsageError(
            f"Run {thread_id!r} is waiting for an answer, and has not crashed. "
            "Give it one: mv.graph.invoke(Command(resume=...), config)."
        )
    base_run, last = BaseRun(engine.history, run), run.tree.turns[-1]
    plan = Plan(
        base_run,
        ReplayPolicy(),
        ForkPoint(base_run.tree, 0),
        goes_on=True,
        isolated=False,
        virtual_time=engine.virtual_time or last.start.virtual_time,
        matcher=partial(LeftoverMatcher, last_saved=(state.metadata or {}).get("step", -2)),
    )
    start = start_after(run, state.config["configurable"].get("checkpoint_id"))
    turn = TurnInput(_unsaved_input(last, state), thaw(last.starts[-1].settings))
    yield from blocking(engine.store.audit, "resume", thread_id, {})
    done = yield from run_replay(
        plan, start, engine.target(thread_id, run), [Leftovers(), Live()], OneTurn(lambda _: turn)
    )
    resumed = yield from blocking(engine.history.stored_run, thread_id)
    done.replay.raise_ending(resumed)
    return resumed


def _unsaved_input(turn: Turn, state: StateSnapshot) -> Any:
    """The turn's input, if it was cut off before that reached a checkpoint."""
    start = turn.start
    if state.config["configurable"].get("checkpoint_id") != start.checkpoint_id:
        return None
    if start.kind != "input" and not state.interrupts:
        return None
    by_id = {id: answer.thaw() for id, answer, *_ in start.answers}
    return dataclasses.replace(exact_input(start), resume=by_id.get(None, by_id)) if by_id else exact_input(start)
