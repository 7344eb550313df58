"""What a replay does around each node."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from langgraph.errors import ParentCommand

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.errors import SandboxError
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.states import edit_state
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.merkle import exact_update
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.graph.unfinished_steps import end_as_recorded, let_siblings_finish, went_on_by_chance
from langgraph_multiverse.replay.guard.scope import Action
from langgraph_multiverse.replay.sandbox import OpenSandbox
from langgraph_multiverse.replay.state.scopes import GuardedScope, SandboxScope, within
from langgraph_multiverse.replay.state.step import NodeStopped, StepReplay
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import canonical, digest


class RouterScope(GuardedScope):
    """The scope of the routers after a node. The routes that they took are not on record."""

    def follow(self, running: StepReplay) -> None:
        """Name the step whose routers these are, which is known only once the node has started."""
        self.running = running

    def decide(self, action: Action) -> None:
        """Block a router's action, unless its node is live or the sandbox allows it."""
        sandbox = self.replay.plan.sandbox
        if self.running is None or (
            sandbox and sandbox.runs_node(self.running.step) and sandbox.allowlist.permits(action)
        ):
            return
        if not self.running.may_go_live:
            _block(self.running, str(action), "that code is in its router")
        self.running.leave_record()


class NodeScope(GuardedScope):
    """The scope of a node's own code, and of any thread or task that it leaves running.

    A node that is about to reach outside is stopped there, and then served its recorded output if that still fits.
    """

    running: StepReplay
    _has_returned = False

    def run(self, work: Callable[[], Work[Any]]) -> Work[Any]:
        """Do the node's work in this scope. What it leaves running stays in the scope afterwards."""
        try:
            return (yield from within(self, work))
        finally:
            self._has_returned = True

    def decide(self, action: Action) -> None:
        """Stop the node, unless its recorded output does not fit and the policy lets it go live."""
        running = self.running
        why = _obstacle(running)
        if why and not running.stopped_before and running.may_go_live:
            running.leave_record()
            return
        if not self._has_returned:
            running.note_stop(action)
        elif why:
            _block(running, str(action), why)
        else:
            self.replay.notes.note_served_node(running.step)
        raise NodeStopped


def run_node(running: StepReplay, state: Any, body: Callable[[Any], Work[Any]]) -> Work[Any]:
    """Run one node's `body` in a replay, and give the update that the graph is to write.

    The node's own code runs, under the guard or in the sandbox, while its calls go to the responders. Before that it
    gets any patch of its input. After that it waits for its place in the recorded order, and its messages get their
    recorded ids and their edits.
    """
    replay, recorded = running.replay, running.recorded
    replay.check()
    if running.step.start.node == START:
        return state
    yield from end_as_recorded(running)
    if not running.is_kept and (stop := replay.limits.count_step()):
        replay.halt(stop)
    if replay.state_patches.are_possible:
        state = _patched_input(running, state)
    sandbox = replay.plan.sandbox if replay.plan.sandbox and replay.plan.sandbox.runs_node(running.step) else None
    try:
        update = yield from _run_in_sandbox(sandbox, running, state, body) if sandbox else _run(running, state, body)
    except Exception:
        yield from running.wait_to_end()
        yield from let_siblings_finish(running)
        raise
    yield from running.wait_to_end()
    replay.check()
    end = recorded.end if recorded and recorded.status == "completed" else None
    if end and not end.raised and (running.is_kept or _may_have_raced(running)) and digest(update) != end.update_hash:
        then = _exact(exact_update(end), update)
        # What lies before the fork point is history, even if a clock or a code change now says otherwise.
        if running.is_kept or sorted(repr(canonical(update))) == sorted(repr(canonical(then))):
            update = then
    update = replay.id_assigner.assign(update)
    return edit_written(replay.bindings, replay.location(running.step, "end"), update) if replay.bindings else update


def _run(running: StepReplay, state: Any, body: Callable[[Any], Work[Any]]) -> Work[Any]:
    if not running.replay.plan.isolated:
        return (yield from body(state))
    return (yield from NodeScope(running.replay, running).run(partial(_run_body, running, state, body)))


def _run_in_sandbox(
    sandbox: OpenSandbox, running: StepReplay, state: Any, body: Callable[[Any], Work[Any]]
) -> Work[Any]:
    """Run a node that the sandbox names.

    Before the fork point it runs for what it does to the sandbox, and the graph gets its recorded output.
    """
    replay, node = running.replay, running.step.start.node
    update = yield from within(SandboxScope(running, node, sandbox.allowlist), partial(body, state))
    replay.check()
    end = running.recorded.end if running.recorded and running.recorded.status == "completed" else None
    is_history = running.is_kept or (replay.plan.strict and not replay.diverged)
    if end is None or end.raised or not is_history or digest(update) == end.update_hash:
        return update
    then = _exact(exact_update(end), update)
    if (
        sandbox.given.check
        and not replay.plan.keeps_sources
        and not sandbox.ids.match(canonical(then), canonical(update))
    ):
        replay.halt(
            SandboxError(
                error_messages.other_world(replay.where(running.step), node, canonical(then), canonical(update))
            )
        )
    return then


def _run_body(running: StepReplay, state: Any, body: Callable[[Any], Work[Any]]) -> Work[Any]:
    """Run a node's code, and serve its recorded output if the guard stops it."""
    recorded, replay = running.recorded, running.replay
    if recorded and went_on_by_chance(recorded) and not (replay.diverged or _obstacle(running)):
        return _serve_whole(running)
    try:
        update = yield from body(state)
    except BaseException:
        # Clients and task groups wrap or swallow the guard's exception, so its note is what counts.
        if running.stopped_before is None:
            raise
    if running.stopped_before is None:
        return update
    running.replay.check()
    if why := _obstacle(running):
        _block(running, running.stopped_before, why)
    return _serve_whole(running)


def _serve_whole(running: StepReplay) -> Any:
    """End a step as the recorded one ended: with its update, its error, its question or its command."""
    assert running.recorded is not None and running.recorded.end is not None
    end = running.recorded.end
    running.replay.notes.note_served_node(running.step)
    running.repeat(running.recorded, "", "")
    if end.error:
        raise rebuild(end.error)
    if end.questions:
        running.pass_on(end.questions, list(running.recorded.walk())[1:])
        running.ask_anew(end.questions)
    if end.raised:
        raise ParentCommand(exact_update(end))
    return exact_update(end)


def _may_have_raced(running: StepReplay) -> bool:
    """Whether the step's update may differ from the record only in its order.

    Threads that send identical requests at once get the recorded answers, in an order that is chance.
    """
    if not running.on_record or running.recorded is None or running.replay.diverged:
        return False
    return any(call.entry.nth for call in running.recorded.calls)


def _obstacle(running: StepReplay) -> str | None:
    """Why the node's recorded output cannot stand in for running it."""
    replay, recorded = running.replay, running.recorded
    if recorded is None or recorded.end is None or recorded.status == "stopped":
        return "the record has no such step"
    if _exact(exact_update(recorded.end), ...) is ...:
        return "its output holds something that could not be stored"
    if running.is_kept:
        return None
    if not running.has_same_input():
        return "its input differs from the record"
    if not running.on_record or replay.notes.changed_answers & _questions_answered(recorded):
        return "its calls so far differ from the record"
    nested = [step for step in list(recorded.walk())[1:] if step.start.scope not in running.step.scopes]
    later = [call for step in (recorded, *nested) for call in step.calls if call not in replay.matcher.used]
    if replay.policy.models == "resample" and any(
        c.entry.kind == "model" and not replay.matcher.is_kept(c) for c in later
    ):
        return "it goes on to call a model, which is to be resampled"
    return "an intervention is aimed at what it does next" if running.is_reached(later, nested) else None


def _questions_answered(recorded: TreeStep) -> set[str]:
    """The hashes of the questions that a step, or one inside it, was resumed from."""
    asked = recorded.turn.previous.open_questions().values() if recorded.turn.previous else ()
    return {str(question[2]) for asker, question in asked if asker.path[: len(recorded.path)] == recorded.path}


def _exact(recorded_update: object, otherwise: object) -> Any:
    """The recorded update, or `otherwise` if only its plain form could be stored."""
    return otherwise if isinstance(recorded_update, dict) and "$plain" in recorded_update else recorded_update


def _block(running: StepReplay, action: str, why: str) -> None:
    node = running.step.start.node
    running.replay.block(node, error_messages.blocked_node(running.replay.where(running.step), node, action, why))


def _patched_input(running: StepReplay, state: Any) -> Any:
    """A node's input with the replay's state patches, which are put on record.

    A `Send` hands its node a payload instead of the state, so a patch has to reach that too.
    """
    replay, start = running.replay, running.step.start
    changes = replay.state_patches.made.get((start.ns, start.superstep), {})
    in_payload: dict[str, Any] = {}
    if start.payload_hash and isinstance(state, Mapping):
        in_payload = {name: value for name, value in changes.items() if name in state}
        others = {
            name: value for name, value in state.items() if name not in replay.state_patches.fields.get(start.ns, ())
        }
        in_payload |= edit_state(replay.bindings, replay.location(running.step, "start"), others, {})
    running.note_patch(changes | in_payload, in_payload=bool(in_payload))
    return {**state, **in_payload} if in_payload else state
