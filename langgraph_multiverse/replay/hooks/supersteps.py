"""The hook before each superstep: pause where the base run did, and patch the state."""

from collections.abc import Callable

from langgraph.errors import GraphInterrupt

from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.compat.graphs import graph_values
from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.schemas import state_types
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.journal.tree import TreeStep, attempt_address
from langgraph_multiverse.replay.graph import durability
from langgraph_multiverse.replay.hooks.wrapping import replay_of
from langgraph_multiverse.replay.state.one_decision import Decided, has_decided
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.step import running_step
from langgraph_multiverse.store.shared import REPLAY_KEY


def begin_superstep(loop: Loop, tick: Callable[[], bool]) -> bool:
    """The hook on a graph's loop. `tick` prepares the next superstep, and says whether there is one."""
    if (replay := replay_of(loop.configurable)) is None:
        return tick()
    invocation = replay.invocation
    invocation.enter(loop, is_top=REPLAY_KEY in loop.configurable and not loop.is_nested)
    if has_tasks := tick():
        _before_tasks(replay, loop)
    else:
        durability.end_loop(invocation, loop)
    return has_tasks


def _before_tasks(replay: ReplayState, loop: Loop) -> None:
    replay.check()
    if has_decided(replay):
        replay.halt(Decided())
    frame = FRAMES.get(loop.run_id)
    if frame is None or not loop.tasks:
        return
    if frame.step is None:
        if _pauses_here(replay, replay.tree.turns[-1].root.number_of(loop.superstep)):
            replay.invocation.cut_off()
            loop.pause()
            raise GraphInterrupt
        if replay.on_superstep:
            replay.on_superstep(replay, loop)
    if replay.state_patches.are_possible:
        outer = running_step(frame)
        _patch_state(replay, loop, outer.step if outer else None, frame.scope_of(loop.run_id))


def _pauses_here(replay: ReplayState, layer: int) -> bool:
    """Whether the base run stopped here by something outside the graph: a breakpoint, a closed stream, a crash."""
    turn = replay.invocation.recorded
    if turn is None or turn.status not in ("interrupted", "stopped") or not replay.matcher.is_past_end(turn, layer):
        return False
    went_no_further = replay.plan.strict or turn.status == "interrupted" or turn is not replay.base_run.tree.turns[-1]
    return went_no_further and not turn.open_questions()


def _patch_state(replay: ReplayState, loop: Loop, outer: TreeStep | None, scope_name: str) -> None:
    """Apply the interventions on the state to the loop's channels, before any task of this superstep reads them."""
    patches, types = replay.state_patches, state_types(loop.channels, None if outer else replay.base_run.history.schema)
    patches.note_fields(loop.namespace, types)
    changes = patches.made.get((loop.namespace, loop.superstep))
    if changes is None:
        changes, state = {}, graph_values(loop.channels, list(types))
        for indices, node in sorted(loop.tasks):
            with replay.lock:
                first, attempts = replay.tree.scope_in(outer, scope_name).slot(loop.superstep, node, indices)
            path = (*outer.path, node) if outer else (node,)
            address, turn = attempt_address(first, len(attempts)), replay.tree.turns[-1].number
            location = Location("start", address, path, turn, diverged=replay.diverged)
            changes |= edit_state(replay.bindings, location, state | changes, types)
    if changes:
        patches.note_changes(loop.namespace, loop.superstep, changes)
        if replay.new_bindings:
            replay.leave_record()
        loop.set_channels(changes)
