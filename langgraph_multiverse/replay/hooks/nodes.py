"""What a replay does around each node."""

from collections.abc import Callable, Mapping
from typing import Any

from langgraph.errors import ParentCommand

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.hashing import canonical, digest
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.merkle import exact_update
from langgraph_multiverse.journal.tree import TapeStep
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.guard.patches import ACTIVE
from langgraph_multiverse.replay.state import Detour, Session
from langgraph_multiverse.replay.step import Playing
from langgraph_multiverse.replay.unfinished_steps import end_as_recorded, let_siblings_finish, went_on_by_chance
from langgraph_multiverse.sync_async import Work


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
    yield from end_as_recorded(playing)
    if not playing.is_kept:
        session.count_step()
    if session.edits_state:
        state = _patched_input(playing, state)
    guard = NodeGuard(playing)
    token = ACTIVE.set(guard)
    try:
        update = yield from _run_body(playing, state, body)
    except Exception:
        yield from let_siblings_finish(playing)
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
    recorded, session = playing.recorded, playing.session
    if recorded and went_on_by_chance(recorded) and not (session.is_real or session.diverged or _obstacle(playing)):
        return _serve_whole(playing)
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
    return _serve_whole(playing)


def _serve_whole(playing: Playing) -> Any:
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
