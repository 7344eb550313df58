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
from langgraph_multiverse.interventions.bound import Place
from langgraph_multiverse.interventions.responses import UNANSWERED, Action, edit_result, is_masked, policy_at
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.journal.message_ids import map_own_result
from langgraph_multiverse.journal.tree import TapeCall
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.injected_state import Sight
from langgraph_multiverse.replay.guard.patches import ACTIVE
from langgraph_multiverse.replay.hooks.models import chat_model
from langgraph_multiverse.replay.state import LiveRequest, Session
from langgraph_multiverse.replay.step import Playing
from langgraph_multiverse.sync_async import Work, blocking, complete, twin

SIMULATOR_PROMPT = (
    "You stand in for a tool in a test of an agent. Given the tool's description, calls of it that really "
    "happened, and a new call, reply with a plausible result for the new call, in the same format, and nothing else."
)
_NOT_ON_RECORD = "which is not in the record"


@dataclass
class Attempt:
    """One call of a tool or an effect."""

    playing: Playing
    frame: CallFrame
    place: Place
    hint: TapeCall | None
    action: Action
    live: Callable[[], Work[Any]]
    description: str = ""
    sight: Sight = Sight()  # noqa: RUF009
    is_transparent: bool = False
    """Its code is a library's, and does nothing but make calls that are recorded themselves."""
    parameter: str | None = None
    """Where a tool was given a bare string, the parameter that takes it."""
    is_repeat: bool = False
    """It is served a pure tool's result that another call has had, or will."""
    match: effect_matching.Match = effect_matching.Match(None)  # noqa: RUF009

    @property
    def session(self) -> Session:
        return self.playing.session

    def answer(self) -> Work[Any]:
        playing, frame, place, action = self.playing, self.frame, self.place, self.action
        policy = policy_at(self.session.aims, place, action, self.session.policy)
        if withheld := frame.scratch.get("withheld"):
            self.match = effect_matching.match(playing, frame, self.hint, withheld)
        recorded = self.match.call if withheld else playing.lookup(frame, self.hint)
        aims = playing.aims_for(recorded)
        yield from playing.inject(frame, place, action, recorded)
        if is_masked(aims, place, action):
            playing.release(recorded)
            playing.patched(frame)
            text = f"Error: {action.name} is not a valid tool."
            return ToolMessage(text, name=action.name, tool_call_id=action.tool_call_id or "", status="error")
        if (result := edit_result(aims, place, action, UNANSWERED)) is not UNANSWERED:
            self.session.record.acted_otherwise |= recorded is None and frame.name not in policy.pure_tools
            playing.patched(frame)
        else:
            result = yield from self._obtain(recorded, policy)
        if (edited := edit_result(aims, place, action, result)) is not result:
            playing.patched(frame)
        return edited

    def _obtain(self, recorded: TapeCall | None, policy: ReplayPolicy) -> Work[Any]:
        session, name = self.session, self.frame.name
        pure = name in policy.pure_tools
        if recorded is None and pure:
            recorded, self.is_repeat = effect_matching.any_like(session, self.frame), True
        obstacle = self._obstacle(recorded, policy) if recorded else self.match.obstacle or _NOT_ON_RECORD
        if self.match.obstacle and session.is_real:
            arguments, where = plain(self.action.arguments), session.where(self.playing.step)
            session.block(name, messages.resumed_otherwise(where, name, arguments, arguments, obstacle))
        given = name in policy.stubs or name in policy.live_tools
        if recorded and obstacle is None:
            stale = not pure and session.diverged and self._is_stale(recorded, policy)
            doubtful = not pure and self.match.is_doubtful
            if not (given and (stale or (doubtful and session.diverged))):
                self.frame.extra.update({"stale": True} if stale or doubtful else {})
                yield from self.playing.linger(recorded)
                return self._serve(recorded)
        self.playing.on_record = False
        if recorded is None:
            session.note_miss(self.playing.step, messages.signature(name, self.action.arguments), policy)
        delegates = self.is_transparent or any(call.has_subgraph for call in session.record.of_name(name))
        # A stub answers calls that are not on record. It must not hide a change made inside one that is.
        is_reopened = bool(recorded and obstacle) and name not in policy.live_tools
        if delegates and (is_reopened or not given) and not session.is_real:
            return (yield from self._enter(policy))  # What it does inside shows whether the replay has diverged.
        session.diverged = True
        session.record.acted_otherwise |= recorded is None
        if name in policy.stubs:
            self.frame.source = "stub"
            arguments = {self.parameter: self.action.arguments["input"]} if self.parameter else self.action.arguments
            arguments = {**effect_matching.wanted_by(policy.stubs[name], self.frame), **arguments}
            return (yield from stubbed(session, policy.stubs[name], arguments))
        if name in policy.live_tools or session.is_real:
            self.frame.source = "live"
            return (yield from run_live(session, name, self.live))
        if policy.simulator is not None:
            self.frame.source = "simulated"
            return (yield from self._simulate(policy.simulator))
        near = recorded or self.hint or next(iter(session.record.of_name(name)), None)
        then = thaw(near.entry.request[0]) if near else None
        where = session.where(self.playing.step)
        session.block(name, messages.blocked_action(where, name, plain(self.action.arguments), then, obstacle or ""))

    def _obstacle(self, recorded: TapeCall, policy: ReplayPolicy) -> str | None:
        """Why a recorded call with these very arguments cannot be served."""
        playing, session = self.playing, self.session
        asked = session.asked.get(self._identity, ())
        if any(digest(question) in session.changed_answers for question in asked):
            return "whose question got another answer than in the record"
        interrupted = self._identity in session.asked or "questions" in (recorded.entry.extra or {})
        if interrupted and recorded.has_subgraph and not session.plan.strict and not session.is_real:
            # Served, a sub-agent leaves no checkpoint for a later attempt to go on from.
            session.asked.setdefault(self._identity, [])
            return "whose sub-agent was interrupted"
        if session.record.is_kept(recorded):
            return None
        if self.sight.fields != frozenset() and not playing.has_same_state(recorded.step, self.sight.fields):
            return "which is given state that differs from the record"
        if recorded.has_subgraph and (policy.models == "resample" or session.plan.cut.lies_within(recorded)):
            return "whose sub-agent is to be run again"
        if playing.is_reached(recorded.nested_calls(), recorded.nested_steps()):
            return "inside which an intervention is aimed"
        return None

    def _is_stale(self, recorded: TapeCall, policy: ReplayPolicy) -> bool:
        session = self.session
        if session.is_real or session.record.is_kept(recorded):
            return False
        with session.lock:
            if session.record.is_stale(recorded, policy.pure_tools):
                return True
        return self.sight.indirect and bool(session.patches)

    @property
    def _identity(self) -> tuple[Any, ...]:
        step = self.playing.step
        return step.path, tuple(step.start.indices), self.frame.label

    def _serve(self, recorded: TapeCall) -> Any:
        extra = recorded.entry.extra or {}
        result = self.playing.serve(self.frame, recorded)
        if "writes" in extra:
            current_task_writes().extend(map(tuple, extra["writes"].thaw()))
        self.playing.pass_on(extra.get("questions", ()), recorded.nested_steps())
        self.playing.ask_again(self._identity, extra.get("questions", ()))
        if recorded.entry.tool_call_id != self.action.tool_call_id or self.is_repeat:
            self.frame.served = None
            result = _rebind(result, self.action.tool_call_id)
        if extra.get("raised"):
            raise ParentCommand(result)
        return result

    def _enter(self, policy: ReplayPolicy) -> Work[Any]:
        """Run a tool that hands its work to a sub-agent. Its own code is guarded, and its calls follow the policy."""
        self.frame.source = "patched"
        token = ACTIVE.set(_Entered(self, policy))
        try:
            return (yield from self.live())
        finally:
            ACTIVE.reset(token)

    def _simulate(self, simulator: Any) -> Work[Any]:
        examples = [
            {"arguments": thaw(call.entry.request[0]), "result": plain(result_of(thaw(call.entry.response)))}
            for call in self.session.record.of_name(self.frame.name)[-3:]
        ]
        case = {"tool": self.frame.name, "description": self.description, "real_calls": examples}
        prompt = [
            ("system", SIMULATOR_PROMPT),
            ("user", json.dumps({**case, "new_call": plain(self.action.arguments)})),
        ]
        model = chat_model(simulator)
        reply = yield from self.session.live_model(
            partial(apart, partial(twin, model.invoke, model.ainvoke, prompt)),
            LiveRequest(model, prompt, {}),
            lambda message: message,
        )
        self.frame.extra["paid"] = tokens_of(reply)
        return str(reply.text)


class _Entered:
    def __init__(self, attempt: Attempt, policy: ReplayPolicy) -> None:
        self.attempt = attempt
        self.session = attempt.session
        self.playing = attempt.playing
        self.allowed = attempt.frame.name in policy.live_nodes

    def outbound(self, action: str) -> None:
        if not self.allowed:
            name, where = self.attempt.frame.name, self.session.where(self.playing.step)
            why = f"which has to run for its sub-agent, but was about to make {action}"
            self.session.block(
                name, messages.blocked_action(where, name, plain(self.attempt.action.arguments), None, why)
            )


def apart(work: Callable[[], Work[Any]]) -> Work[Any]:
    """Run the debugger's own code, such as a stub, outside the graph's context: unguarded and unrecorded."""
    active, config = ACTIVE.set(None), var_child_runnable_config.set(None)
    try:
        return (yield from work())
    finally:
        var_child_runnable_config.reset(config)
        ACTIVE.reset(active)


def stubbed(session: Session, stub: Any, arguments: Any) -> Work[Any]:
    if not callable(stub):
        return stub
    try:
        inspect.signature(stub).bind(**arguments)
    except TypeError as error:
        session.halt(UsageError(f"A stub cannot take {sorted(arguments)}: {error}. Write it as lambda **args: ..."))
    except ValueError:
        pass  # A built-in, whose signature is unknown.
    return (yield from apart(partial(complete, stub, **arguments)))


def run_live(session: Session, name: str, live: Callable[[], Work[Any]]) -> Work[Any]:
    if not session.is_real:
        details = {"tool": name, "branch_id": session.plan.branch_id}
        audit = partial(
            blocking, session.source.history.store.audit, "live_tool", session.source.run.thread_id, details
        )
        yield from apart(audit)
    return (yield from session.permitted(live))


def unrecorded_action(session: Session, playing: Playing | None, name: str) -> None:
    """Refuse a tool or effect that no callback of ours saw, unless it may run."""
    if session.is_real:
        return
    session.tally.escaped.append(name)
    if name not in session.policy.live_tools:
        session.block(name, messages.escaped(session.where(playing.step) if playing else "A tool", name))


def _rebind(result: Any, tool_call_id: str | None) -> Any:
    """A recorded result as that of another call. It gets a new id, or it would replace the first in state."""
    if isinstance(result, ToolMessage) and tool_call_id is None:
        return result.content
    return map_own_result(result, lambda own: own.model_copy(update={"tool_call_id": tool_call_id, "id": None}))
