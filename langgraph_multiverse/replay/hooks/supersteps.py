"""What a replay does before each superstep: pause where the base run did, and patch the state."""

from typing import Any

from langgraph.errors import GraphInterrupt

from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.compat.graphs import START, graph_values, task_indices
from langgraph_multiverse.compat.loops import loop_namespace, set_channels
from langgraph_multiverse.interventions.bound import Place
from langgraph_multiverse.interventions.schemas import state_types
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.journal.tree import TapeStep, attempt_address
from langgraph_multiverse.replay.state import Session
from langgraph_multiverse.replay.step import playing_of


def before_superstep(session: Session, loop: Any) -> None:
    """The loop has chosen its next tasks, and none has started."""
    session.check()
    ns = loop_namespace(loop)
    session.nodes[ns] = loop.nodes
    tasks = [task for task in loop.tasks.values() if task.name != START]
    frame = FRAMES.get(loop.manager.run_id)
    if not tasks or frame is None:
        return
    if frame.step is None:
        if _pauses_here(session, session.own.feeds[-1].root.number_of(loop.step)):
            if session.feed and session.feed.status == "stopped":
                session.cut_off = session.feed
            loop.status = "interrupt_before"
            raise GraphInterrupt
        if session.on_superstep:
            session.on_superstep(loop)
    if session.edits_state:
        outer = playing_of(frame)
        _patch_state(session, loop, outer.step if outer else None, frame.scope_of(loop.manager.run_id), tasks)


def _pauses_here(session: Session, layer: int) -> bool:
    """Whether the base run stopped here by something outside the graph: a breakpoint, a closed stream, a crash."""
    feed = session.feed
    if (
        feed is None
        or layer <= feed.root.depth
        or feed.status not in ("interrupted", "stopped")
        or feed.open_questions()
    ):
        return False
    return session.plan.strict or feed.status == "interrupted" or feed is not session.source.tape.feeds[-1]


def _patch_state(session: Session, loop: Any, outer: TapeStep | None, scope_name: str, tasks: list[Any]) -> None:
    ns = loop_namespace(loop)
    types = session.fields[ns] = state_types(loop.channels, None if outer else session.source.schema)
    changes = session.patches.get((ns, loop.step))
    if changes is None:
        changes, state = {}, graph_values(loop.channels, list(types))
        for task in sorted(tasks, key=lambda task: (task_indices(task.path), task.name)):
            with session.lock:
                first, attempts = session.own.scope_in(outer, scope_name).slot(
                    loop.step, task.name, task_indices(task.path)
                )
            path = (*outer.path, task.name) if outer else (task.name,)
            address, turn = attempt_address(first, len(attempts)), session.own.feeds[-1].turn
            changes |= edit_state(
                session.aims,
                Place("start", address, path, turn, diverged=session.diverged),
                state | changes,
                types,
            )
    if changes:
        session.patches[ns, loop.step] = changes
        session.diverged |= any(not aim.inherited for aim in session.aims)
        set_channels(loop, changes)
