"""What a replay does before each superstep: pause where the base run did, and patch the state."""

from typing import Any

from langgraph.errors import GraphInterrupt

from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.compat.graphs import START, graph_values, task_indices
from langgraph_multiverse.compat.loops import loop_namespace, set_channels
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.schemas import state_types
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.journal.tree import TreeStep, attempt_address
from langgraph_multiverse.replay.state import ReplayState
from langgraph_multiverse.replay.step import running_step


def before_superstep(replay: ReplayState, loop: Any) -> None:
    """The loop has chosen its next tasks, and none has started."""
    replay.check()
    ns = loop_namespace(loop)
    replay.nodes[ns] = loop.nodes
    tasks = [task for task in loop.tasks.values() if task.name != START]
    frame = FRAMES.get(loop.manager.run_id)
    if not tasks or frame is None:
        return
    if frame.step is None:
        if _pauses_here(replay, replay.own.turns[-1].root.number_of(loop.step)):
            if replay.turn and replay.turn.status == "stopped":
                replay.cut_off = replay.turn
            loop.status = "interrupt_before"
            raise GraphInterrupt
        if replay.on_superstep:
            replay.on_superstep(loop)
    if replay.edits_state:
        outer = running_step(frame)
        _patch_state(replay, loop, outer.step if outer else None, frame.scope_of(loop.manager.run_id), tasks)


def _pauses_here(replay: ReplayState, layer: int) -> bool:
    """Whether the base run stopped here by something outside the graph: a breakpoint, a closed stream, a crash."""
    turn = replay.turn
    if (
        turn is None
        or layer <= turn.root.depth
        or turn.status not in ("interrupted", "stopped")
        or turn.open_questions()
    ):
        return False
    return replay.plan.strict or turn.status == "interrupted" or turn is not replay.base_run.tree.turns[-1]


def _patch_state(replay: ReplayState, loop: Any, outer: TreeStep | None, scope_name: str, tasks: list[Any]) -> None:
    ns = loop_namespace(loop)
    types = replay.fields[ns] = state_types(loop.channels, None if outer else replay.base_run.history.schema)
    changes = replay.patches.get((ns, loop.step))
    if changes is None:
        changes, state = {}, graph_values(loop.channels, list(types))
        for task in sorted(tasks, key=lambda task: (task_indices(task.path), task.name)):
            with replay.lock:
                first, attempts = replay.own.scope_in(outer, scope_name).slot(
                    loop.step, task.name, task_indices(task.path)
                )
            path = (*outer.path, task.name) if outer else (task.name,)
            address, turn = attempt_address(first, len(attempts)), replay.own.turns[-1].number
            changes |= edit_state(
                replay.bindings,
                Location("start", address, path, turn, diverged=replay.diverged),
                state | changes,
                types,
            )
    if changes:
        replay.patches[ns, loop.step] = changes
        replay.diverged |= any(not binding.inherited for binding in replay.bindings)
        set_channels(loop, changes)
