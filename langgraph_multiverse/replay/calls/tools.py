"""Answering a tool's or an effect's calls in a replay. This is where the promise of no repeated side effect is kept."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import ParentCommand

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.compat.graphs import current_task_writes
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.hashing import digest, plain
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.responses import UNANSWERED, CallDetails, edit_result, is_masked, policy_at
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.journal.message_ids import map_own_result
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.injected_state import VisibleState
from langgraph_multiverse.replay.guard.scope import SCOPE, Action
from langgraph_multiverse.replay.hooks.models import chat_model
from langgraph_multiverse.replay.state import LiveRequest, ReplayState
from langgraph_multiverse.replay.step import StepReplay
from langgraph_multiverse.sync_async import Work, blocking, complete, twin

SIMULATOR_PROMPT = (
    "You stand in for a tool in a test of an agent. Given the tool's description, calls of it that really "
    "happened, and a new call, reply with a plausible result for the new call, in the same format, and nothing else."
)
_NOT_ON_RECORD = "which is not in the record"


@dataclass
class Attempt:
    """One call of a tool or an effect."""

    running: StepReplay
    frame: CallFrame
    location: Location
    hint: TreeCall | None
    action: CallDetails
    live: Callable[[], Work[Any]]
    description: str = ""
    visible_state: VisibleState = VisibleState()  # noqa: RUF009
    is_transparent: bool = False
    """Its code is a library's, and does nothing but make calls that are recorded themselves."""
    parameter: str | None = None
    """Where a tool was given a bare string, the parameter that takes it."""
    is_repeat: bool = False
    """It is served a pure tool's result that another call has had, or will."""
    match: effect_matching.EffectMatch = effect_matching.EffectMatch(None)  # noqa: RUF009

    @property
    def replay(self) -> ReplayState:
        return self.running.replay

    def answer(self) -> Work[Any]:
        running, frame, location, action = self.running, self.frame, self.location, self.action
        policy = policy_at(self.replay.bindings, location, action, self.replay.policy)
        if withheld := frame.scratch.get("withheld"):
            self.match = effect_matching.match(running, frame, self.hint, withheld)
        recorded = self.match.call if withheld else running.lookup(frame, self.hint)
        bindings = running.bindings_for(recorded)
        yield from running.inject(frame, location, action, recorded)
        if is_masked(bindings, location, action):
            running.release(recorded)
            running.patched(frame)
            text = f"Error: {action.name} is not a valid tool."
            return ToolMessage(text, name=action.name, tool_call_id=action.tool_call_id or "", status="error")
        if (result := edit_result(bindings, location, action, UNANSWERED)) is not UNANSWERED:
            self.replay.matcher.acted_otherwise |= recorded is None and frame.name not in policy.pure_tools
            running.patched(frame)
        else:
            result = yield from self._obtain(recorded, policy)
        if (edited := edit_result(bindings, location, action, result)) is not result:
            running.patched(frame)
        return edited

    def _obtain(self, recorded: TreeCall | None, policy: ReplayPolicy) -> Work[Any]:
        replay, name = self.replay, self.frame.name
        pure = name in policy.pure_tools
        if recorded is None and pure:
            recorded, self.is_repeat = effect_matching.any_like(replay, self.frame), True
        obstacle = self._obstacle(recorded, policy) if recorded else self.match.obstacle or _NOT_ON_RECORD
        if self.match.obstacle and replay.is_real:
            arguments, where = plain(self.action.arguments), replay.where(self.running.step)
            replay.block(name, messages.resumed_otherwise(where, name, arguments, arguments, obstacle))
        given = name in policy.stubs or name in policy.live_tools
        if recorded and obstacle is None:
            stale = not pure and replay.diverged and self._is_stale(recorded, policy)
            doubtful = not pure and self.match.is_doubtful
            if not (given and (stale or (doubtful and replay.diverged))):
                self.frame.extra.update({"stale": True} if stale or doubtful else {})
                yield from self.running.linger(recorded)
                return self._serve(recorded)
        self.running.on_record = False
        if recorded is None:
            replay.note_miss(self.running.step, messages.signature(name, self.action.arguments), policy)
        delegates = self.is_transparent or any(call.has_subgraph for call in replay.matcher.of_name(name))
        # A stub answers calls that are not on record. It must not hide a change made inside one that is.
        is_reopened = bool(recorded and obstacle) and name not in policy.live_tools
        if delegates and (is_reopened or not given) and not replay.is_real:
            return (yield from self._enter(policy))  # What it does inside shows whether the replay has diverged.
        replay.diverged = True
        replay.matcher.acted_otherwise |= recorded is None
        if name in policy.stubs:
            self.frame.source = "stub"
            arguments = {self.parameter: self.action.arguments["input"]} if self.parameter else self.action.arguments
            arguments = {**effect_matching.wanted_by(policy.stubs[name], self.frame), **arguments}
            return (yield from stubbed(replay, policy.stubs[name], arguments))
        if name in policy.live_tools or replay.is_real:
            self.frame.source = "live"
            return (yield from run_live(replay, name, self.live))
        if policy.simulator is not None:
            self.frame.source = "simulated"
            return (yield from self._simulate(policy.simulator))
        near = recorded or self.hint or next(iter(replay.matcher.of_name(name)), None)
        then = thaw(near.entry.request[0]) if near else None
        where = replay.where(self.running.step)
        replay.block(name, messages.blocked_action(where, name, plain(self.action.arguments), then, obstacle or ""))

    def _obstacle(self, recorded: TreeCall, policy: ReplayPolicy) -> str | None:
        """Why a recorded call with these very arguments cannot be served."""
        running, replay = self.running, self.replay
        asked = replay.asked.get(self._identity, ())
        if any(digest(question) in replay.changed_answers for question in asked):
            return "whose question got another answer than in the record"
        interrupted = self._identity in replay.asked or "questions" in (recorded.entry.extra or {})
        if interrupted and recorded.has_subgraph and not replay.plan.strict and not replay.is_real:
            # Served, a sub-agent leaves no checkpoint for a later attempt to go on from.
            replay.asked.setdefault(self._identity, [])
            return "whose sub-agent was interrupted"
        if replay.matcher.is_kept(recorded):
            return None
        if self.visible_state.fields != frozenset() and not running.has_same_state(
            recorded.step, self.visible_state.fields
        ):
            return "which is given state that differs from the record"
        if recorded.has_subgraph and (policy.models == "resample" or replay.plan.fork_point.lies_within(recorded)):
            return "whose sub-agent is to be run again"
        if running.is_reached(recorded.nested_calls(), recorded.nested_steps()):
            return "inside which an intervention is aimed"
        return None

    def _is_stale(self, recorded: TreeCall, policy: ReplayPolicy) -> bool:
        replay = self.replay
        if replay.is_real or replay.matcher.is_kept(recorded):
            return False
        with replay.lock:
            if replay.matcher.is_stale(recorded, policy.pure_tools):
                return True
        return self.visible_state.indirect and bool(replay.patches)

    @property
    def _identity(self) -> tuple[Any, ...]:
        step = self.running.step
        return step.path, tuple(step.start.indices), self.frame.label

    def _serve(self, recorded: TreeCall) -> Any:
        extra = recorded.entry.extra or {}
        result = self.running.serve(self.frame, recorded)
        if "writes" in extra:
            current_task_writes().extend(map(tuple, extra["writes"].thaw()))
        self.running.pass_on(extra.get("questions", ()), recorded.nested_steps())
        self.running.ask_again(self._identity, extra.get("questions", ()))
        if recorded.entry.tool_call_id != self.action.tool_call_id or self.is_repeat:
            self.frame.served = None
            result = _rebind(result, self.action.tool_call_id)
        if extra.get("raised"):
            raise ParentCommand(result)
        return result

    def _enter(self, policy: ReplayPolicy) -> Work[Any]:
        """Run a tool that hands its work to a sub-agent. Its own code is guarded, and its calls follow the policy."""
        self.frame.source = "patched"
        token = SCOPE.set(_Entered(self, policy))
        try:
            return (yield from self.live())
        finally:
            SCOPE.reset(token)

    def _simulate(self, simulator: Any) -> Work[Any]:
        examples = [
            {"arguments": thaw(call.entry.request[0]), "result": plain(result_of(thaw(call.entry.response)))}
            for call in self.replay.matcher.of_name(self.frame.name)[-3:]
        ]
        case = {"tool": self.frame.name, "description": self.description, "real_calls": examples}
        prompt = [
            ("system", SIMULATOR_PROMPT),
            ("user", json.dumps({**case, "new_call": plain(self.action.arguments)})),
        ]
        model = chat_model(simulator)
        reply = yield from self.replay.live_model(
            partial(apart, partial(twin, model.invoke, model.ainvoke, prompt)),
            LiveRequest(model, prompt, {}),
            lambda message: message,
        )
        self.frame.extra["paid"] = tokens_of(reply)
        return str(reply.text)


class _Entered:
    def __init__(self, attempt: Attempt, policy: ReplayPolicy) -> None:
        self.attempt = attempt
        self.replay = attempt.replay
        self.running = attempt.running
        self.allowed = attempt.frame.name in policy.live_nodes

    def outbound(self, action: Action) -> None:
        self.replay.refuse_handler(action)
        if not self.allowed:
            name, where = self.attempt.frame.name, self.replay.where(self.running.step)
            why = f"which has to run for its sub-agent, but was about to make {action}"
            self.replay.block(
                name, messages.blocked_action(where, name, plain(self.attempt.action.arguments), None, why)
            )


def apart(work: Callable[[], Work[Any]]) -> Work[Any]:
    """Run the debugger's own code, such as a stub, outside the graph's context: unguarded and unrecorded."""
    active, config = SCOPE.set(None), var_child_runnable_config.set(None)
    try:
        return (yield from work())
    finally:
        var_child_runnable_config.reset(config)
        SCOPE.reset(active)


def stubbed(replay: ReplayState, stub: Any, arguments: Any) -> Work[Any]:
    if not callable(stub):
        return stub
    try:
        inspect.signature(stub).bind(**arguments)
    except TypeError as error:
        replay.halt(UsageError(f"A stub cannot take {sorted(arguments)}: {error}. Write it as lambda **args: ..."))
    except ValueError:
        pass  # A built-in, whose signature is unknown.
    return (yield from apart(partial(complete, stub, **arguments)))


def run_live(replay: ReplayState, name: str, live: Callable[[], Work[Any]]) -> Work[Any]:
    if not replay.is_real:
        details = {"tool": name, "branch_id": replay.plan.branch_id}
        audit = partial(
            blocking, replay.base_run.history.store.audit, "live_tool", replay.base_run.run.thread_id, details
        )
        yield from apart(audit)
    return (yield from replay.permitted(live))


def unrecorded_action(replay: ReplayState, running: StepReplay | None, name: str) -> None:
    """Refuse a tool or effect that no callback of ours saw, unless it may run."""
    if replay.is_real:
        return
    replay.counts.escaped.append(name)
    if name not in replay.policy.live_tools:
        replay.block(name, messages.escaped(replay.where(running.step) if running else "A tool", name))


def _rebind(result: Any, tool_call_id: str | None) -> Any:
    """A recorded result as that of another call. It gets a new id, or it would replace the first in state."""
    if isinstance(result, ToolMessage) and tool_call_id is None:
        return result.content
    return map_own_result(result, lambda own: own.model_copy(update={"tool_call_id": tool_call_id, "id": None}))
