"""What a replay does around each node and before each superstep."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from langgraph.errors import GraphInterrupt, ParentCommand

from langgraph_multiverse.capture.failures import rebuild
from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.capture.merkle import exact_update
from langgraph_multiverse.capture.tape import TapeStep, attempt_address
from langgraph_multiverse.hashing import canonical, digest
from langgraph_multiverse.internals import (
    ERROR_HANDLER,
    START,
    graph_values,
    loop_namespace,
    set_channels,
    task_indices,
)
from langgraph_multiverse.interventions.aim import Place
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.schemas import state_types
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.guard import ACTIVE
from langgraph_multiverse.replay.playing import Playing, playing_of
from langgraph_multiverse.replay.session import Detour, Session
from langgraph_multiverse.twins import Work, sleep

_SIBLING_WAIT = 2.0
_TIMEOUT: Any = [
    "NodeTimeoutError",
    "The node timed out.",
    "NodeTimeoutError()",
    ["langgraph.errors:NodeTimeoutError"],
    {},
]


class RouterGuard:
    """What the guard asks while the routers after a node run. The routes they took are not on record."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.playing: Playing | None = None

    def outbound(self, action: str) -> None:
        if self.playing is None or self.session.is_real:
            return
        if not _may_go_live(self.playing):
            _block(self.playing, action, "that code is in its router")
        self.playing.leave_record()


class NodeGuard:
    """What the guard asks while a node's own code runs, and any thread or task that it leaves running."""

    def __init__(self, playing: Playing) -> None:
        self.session = playing.session
        self.playing = playing
        self.has_returned = False

    def outbound(self, action: str) -> None:
        playing = self.playing
        if self.session.is_real:
            return
        why = _obstacle(playing)
        if why and not playing.stopped_before and _may_go_live(playing):
            playing.leave_record()
            return
        if not self.has_returned:
            playing.stopped_before = playing.stopped_before or action
        elif why:
            _block(playing, action, why)
        else:
            self.session.tally.served_nodes.append("/".join(playing.step.path))
        raise Detour


def _may_go_live(playing: Playing) -> bool:
    path = playing.step.path
    return any(name in playing.session.policy.live_nodes for name in (*path, "/".join(path)))


def run_node(playing: Playing, state: Any, body: Callable[[Any], Work[Any]]) -> Work[Any]:
    session, recorded = playing.session, playing.recorded
    session.check()
    if playing.step.start.node == START:
        return state
    if recorded and recorded.status == "stopped" and _ends_as_recorded(playing):
        yield from _cut_off(playing, recorded)
    if not playing.is_kept:
        session.count_step()
    if session.edits_state:
        state = _patched_input(playing, state)
    guard = NodeGuard(playing)
    token = ACTIVE.set(guard)
    try:
        update = yield from _run_body(playing, state, body)
    except Exception:
        if recorded and recorded.status == "failed" and not session.diverged:
            yield from _wait_for_siblings(playing, recorded, "completed")
        raise
    finally:
        guard.has_returned = True
        ACTIVE.reset(token)
    session.check()
    end = recorded.end if recorded and recorded.status == "completed" else None
    if end and not end.raised and (playing.is_kept or _may_have_raced(playing)) and digest(update) != end.update_hash:
        then = _exact(exact_update(end), update)
        # What lies before the fork point is history, even if a clock or a code change now says otherwise.
        if playing.is_kept or sorted(repr(canonical(update))) == sorted(repr(canonical(then))):
            update = then
    update = session.dealer.deal(update)
    return edit_written(session.aims, session.place(playing.step, "end"), update) if session.aims else update


def _run_body(playing: Playing, state: Any, body: Callable[[Any], Work[Any]]) -> Work[Any]:
    try:
        update = yield from body(state)
    except BaseException:
        # Clients and task groups wrap or swallow the guard's exception, so its note is what counts.
        if playing.stopped_before is None:
            raise
    if playing.stopped_before is None:
        return update
    playing.session.check()
    if why := _obstacle(playing):
        _block(playing, playing.stopped_before, why)
    assert playing.recorded is not None and playing.recorded.end is not None
    end = playing.recorded.end
    playing.session.tally.served_nodes.append("/".join(playing.step.path))
    playing.repeat(playing.recorded, "", "")
    if end.error:
        raise rebuild(end.error)
    if end.questions:
        playing.pass_on(end.questions, list(playing.recorded.walk())[1:])
        playing.ask_anew(end.questions)
    if end.raised:
        raise ParentCommand(exact_update(end))
    return exact_update(end)


def _may_have_raced(playing: Playing) -> bool:
    """Threads that send identical requests at once get the recorded answers, in an order that is chance."""
    if not playing.on_record or playing.recorded is None or playing.session.diverged:
        return False
    return any(call.entry.nth for call in playing.recorded.calls)


def _obstacle(playing: Playing) -> str | None:
    """Why the node's recorded output cannot stand in for running it."""
    session, recorded = playing.session, playing.recorded
    if recorded is None or recorded.end is None or recorded.status == "stopped":
        return "the record has no such step"
    if _exact(exact_update(recorded.end), ...) is ...:
        return "its output holds something that could not be stored"
    if playing.is_kept:
        return None
    if not playing.has_same_input():
        return "its input differs from the record"
    if not playing.on_record or session.changed_answers & _questions_answered(recorded):
        return "its calls so far differ from the record"
    nested = [step for step in list(recorded.walk())[1:] if step.start.scope not in playing.step.scopes]
    later = [call for step in (recorded, *nested) for call in step.calls if call not in session.record.used]
    if session.policy.models == "resample" and any(
        c.entry.kind == "model" and not session.record.is_kept(c) for c in later
    ):
        return "it goes on to call a model, which is to be resampled"
    return "an intervention is aimed at what it does next" if playing.is_reached(later, nested) else None


def _questions_answered(recorded: TapeStep) -> set[str]:
    asked = recorded.feed.previous.open_questions().values() if recorded.feed.previous else ()
    return {str(question[2]) for asker, question in asked if asker.path[: len(recorded.path)] == recorded.path}


def _exact(recorded_update: Any, otherwise: Any) -> Any:
    return otherwise if isinstance(recorded_update, dict) and "$plain" in recorded_update else recorded_update


def _block(playing: Playing, action: str, why: str) -> None:
    node = playing.step.start.node
    playing.session.block(node, messages.blocked_node(playing.session.where(playing.step), node, action, why))


def _ends_as_recorded(playing: Playing) -> bool:
    session, recorded = playing.session, playing.recorded
    if session.is_real or session.diverged or recorded is None:
        return False
    is_past = playing.is_kept or recorded.feed is not session.source.tape.feeds[-1]
    return session.plan.strict or is_past or _timed_out(recorded)


def _siblings(step: TapeStep) -> list[TapeStep]:
    layer = step.scope.layers.get(step.scope.number_of(step.start.superstep), {})
    return [attempts[-1] for attempts in list(layer.values()) if attempts and step not in attempts]


def _cut_off(playing: Playing, recorded: TapeStep) -> Work[None]:
    """The base run ended while this step was under way, so the replay does too."""
    playing.frame.cut = True
    playing.repeat(recorded, "", "")
    yield from _wait_for_siblings(playing, recorded, "completed", "failed")
    failed = next((step.end for step in _siblings(recorded) if step.end and step.status == "failed"), None)
    if failed:
        raise rebuild(failed.error)
    if _timed_out(recorded):
        end = recorded.feed.ends[recorded.start.turn]
        raise rebuild(end.error if end.error and end.error[0] == _TIMEOUT[0] else _TIMEOUT)
    if recorded.feed.status == "stopped":
        playing.session.cut_off = recorded.feed
    raise GraphInterrupt


def _timed_out(recorded: TapeStep) -> bool:
    """A node's `timeout` cancels it without telling its callbacks why, and the turn goes on or fails."""
    end = recorded.feed.ends.get(recorded.start.turn)
    cancelled = recorded.end is not None and recorded.end.error[:1] == ["CancelledError"]
    if end is None or not cancelled or any(step.status == "failed" for step in _siblings(recorded)):
        return False
    return end.status == "completed" or (end.status == "failed" and end.error[0] == _TIMEOUT[0]) or _went_on(recorded)


def _went_on(recorded: TapeStep) -> bool:
    attempts = recorded.scope.slot(recorded.start.superstep, recorded.start.node, recorded.start.indices)[1]
    return attempts[-1] is not recorded


def _wait_for_siblings(playing: Playing, recorded: TapeStep, *statuses: str) -> Work[None]:
    """A served failure comes at once, and would cancel parallel steps that had time to finish in the base run."""
    wanted = {
        step.address
        for step in _siblings(recorded)
        if step.status in statuses and not step.start.node.startswith(ERROR_HANDLER)
    }
    deadline = time.monotonic() + _SIBLING_WAIT
    while wanted - {step.address for step in _siblings(playing.step) if step.end} and time.monotonic() < deadline:
        yield from sleep(0.001)


def _patched_input(playing: Playing, state: Any) -> Any:
    """A `Send` hands its node a payload instead of the state, so a patch has to reach that too."""
    session, start = playing.session, playing.step.start
    changes = dict(session.patches.get((start.ns, start.superstep), {}))
    if start.payload_hash and isinstance(state, Mapping):
        in_payload = {name: value for name, value in changes.items() if name in state}
        others = {name: value for name, value in state.items() if name not in session.fields.get(start.ns, ())}
        in_payload |= edit_state(session.aims, session.place(playing.step, "start"), others, {})
        if in_payload:
            state, changes, playing.payload_patched = {**state, **in_payload}, changes | in_payload, True
            playing.leave_record()
    playing.frame.patch = playing.step.patch = changes or None
    return state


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
