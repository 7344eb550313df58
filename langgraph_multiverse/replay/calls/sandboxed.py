"""Running tools in the replay's sandbox."""

import re
import time
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, ParentCommand

from langgraph_multiverse.compat.runnables import format_tool_output
from langgraph_multiverse.errors import SandboxError
from langgraph_multiverse.interventions.responses import UNANSWERED, edit_result, is_masked
from langgraph_multiverse.journal import failures
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls import stubs, sub_agents
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.recorded import Recorded
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.sandbox import OpenSandbox
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import SandboxScope, StandInScope, apart, within
from langgraph_multiverse.sync_async import Work, sleep
from langgraph_multiverse.values.hashing import canonical, plain

_ORDER_WAIT = 2.0
"""Seconds that a call waits for a parallel one which ended before it in the base run, and may have no worker now."""
_OUTAGE = re.compile(r"Timeout|Connect|RateLimit|Unavailable")
"""In the class names of errors which say that a call never reached its service."""
_has_followed: ContextVar[bool] = ContextVar("multiverse_sandbox_has_followed", default=False)
"""Set while a call is served that the sandbox has just made too, so that `observe` does not take it for missed."""


class Sandboxed(Responder):
    """Answers the calls of the sandbox's tools.

    Before the fork point it follows the record: each call is made in the sandbox, for what it does to that world, and
    its result is checked. The graph is then served the recorded one, so that history stays as it was. In a replay of
    the run itself, that holds to the end. From the fork point on, the graph gets the sandbox's own result.
    """

    def __init__(self, sandbox: OpenSandbox, recorded: Recorded) -> None:
        self._sandbox = sandbox
        self._recorded = recorded
        self._followed: set[TreeCall] = set()

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall):
            return None
        recorded, replay = call.recorded, call.replay
        if call.name not in self._sandbox.given.tools:
            is_needed = recorded and recorded.has_subgraph and self._holds_its_calls(recorded)
            return Response((yield from sub_agents.enter(call))) if is_needed else None
        if recorded and (replay.plan.strict or replay.matcher.is_kept(recorded)):
            try:
                return Response((yield from self._follow(call, recorded)))
            finally:
                self._followed.add(recorded)
        call.frame.source = "sandbox"
        call.running.note_other_call()
        if recorded is None:
            replay.note_miss(
                call.running.step, error_messages.signature(call.name, call.details.arguments), call.policy
            )
            call.leave_record("sandbox")
        work = self._run(call)
        result = yield from stubs.blamed(call, "stand-in", work) if call.name in self._sandbox.given.stand_ins else work
        return Response(self._sandbox.ids.for_graph(result))

    def observe(self, replay: ReplayState, served: CallEntry) -> None:
        """End the replay if one of the sandbox's tools was served unseen, since its world would lack that call."""
        is_its_own = served.kind in ("tool", "effect") and served.name in self._sandbox.given.tools
        if is_its_own and not _has_followed.get():
            replay.halt(SandboxError(error_messages.sandbox_missed(served.name)))

    def _holds_its_calls(self, recorded: TreeCall) -> bool:
        """Whether a recorded sub-agent used a tool or node of the sandbox, and so must be entered."""
        tools = self._sandbox.given.tools
        steps = recorded.nested_steps()
        return any(each.entry.name in tools for each in recorded.nested_calls()) or any(
            map(self._sandbox.runs_node, steps)
        )

    def _run(self, call: ToolCall) -> Work[Any]:
        """Run the tool's stand-in or its own code under the sandbox's allowlist, with the sandbox's ids."""
        sandbox = self._sandbox
        if stand_in := sandbox.given.stand_ins.get(call.name):
            work = stubs.bound_to(stand_in, call, sandbox.ids.for_sandbox(call.arguments))
            return apart(StandInScope(call.running, call.name, sandbox.allowlist), work)
        scope = SandboxScope(call.running, call.name, sandbox.allowlist)
        return within(scope, partial(call.live, sandbox.ids.for_sandbox))

    def _follow(self, call: ToolCall, recorded: TreeCall) -> Work[Any]:
        """Make a recorded call in the sandbox, check its outcome, and serve the recorded one."""
        has_stand_in = call.name in self._sandbox.given.stand_ins
        is_made = _took_effect(call, recorded) and not (has_stand_in and "questions" in (recorded.entry.extra or {}))
        if is_made:
            call.frame.source = "recorded"
            yield from self._wait_for_earlier(call.replay, recorded)
            try:
                outcome = yield from self._run(call)
            except ParentCommand as command:
                outcome = command.args[0]
            except GraphBubbleUp:
                raise  # Its own `interrupt()`, which the recorded resume answers.
            except Exception as error:
                outcome = error
            self._check(call, recorded, outcome)
        token = _has_followed.set(True)
        try:
            return (yield from self._recorded.serve_tool(call, recorded, has_run=is_made and not has_stand_in))
        finally:
            _has_followed.reset(token)

    def _wait_for_earlier(self, replay: ReplayState, recorded: TreeCall) -> Work[None]:
        """Wait for the parallel calls that ended before this one in the base run, so that the world sees that order."""
        step, tools = recorded.step, self._sandbox.given.tools
        layer = step.scope.layers.get(step.scope.number_of(step.start.superstep), {})
        beside = (call for attempts in layer.values() for each in attempts for call in each.calls)
        earlier = {
            call
            for call in beside
            if call.entry.name in tools and not (call.entry.inside or call.entry.error) and _end(call) < _end(recorded)
            if replay.plan.strict or replay.matcher.is_kept(call)
        }
        deadline = time.monotonic() + _ORDER_WAIT
        while not recorded.entry.inside and not earlier <= self._followed and time.monotonic() < deadline:
            replay.check()
            yield from sleep(0.001)

    def _check(self, call: ToolCall, recorded: TreeCall, outcome: object) -> None:
        """End the replay unless the sandbox's result or exception is the recorded one, ids and times aside."""
        entry, then = recorded.entry, thaw(recorded.entry.response)
        had_failed = bool(entry.error) or (isinstance(then, ToolMessage) and then.status == "error")
        if isinstance(outcome, Exception):
            if call.name in self._sandbox.given.stand_ins and not had_failed:
                stubs.blame(call, "stand-in", outcome)
            is_same, now = had_failed, failures.summary(failures.describe(outcome))
        else:
            now = result_of(format_tool_output(outcome, None, call.details.tool_call_id, call.name))
            both = canonical(result_of(then)), canonical(now)
            is_same = not entry.error and self._sandbox.ids.match(*both, asked=call.details.arguments, tool=call.name)
        # A result that was patched, stubbed or simulated never came from any world.
        is_real = entry.source in ("live", "recorded", "sandbox")
        if not is_same and is_real and self._sandbox.given.check and not call.replay.plan.keeps_sources:
            what = error_messages.signature(call.name, call.details.arguments)
            shown = failures.summary(entry.error) or plain(result_of(then))
            call.replay.halt(SandboxError(error_messages.other_world(call.where, what, shown, plain(now))))


def _took_effect(call: ToolCall, recorded: TreeCall) -> bool:
    """False for a call that never reached the world: an outage stopped it, or an intervention answered it."""
    entry, bindings = recorded.entry, call.replay.bindings
    if entry.error:
        is_outage = any(map(_OUTAGE.search, entry.error[3])) or entry.error[4].get("status_code", "").startswith("5")
        return not is_outage and entry.source != "patched"
    if entry.source != "patched":
        return True
    is_answered = edit_result(bindings, call.location, call.details, UNANSWERED) is not UNANSWERED
    return not (is_answered or is_masked(bindings, call.location, call.details))


def _end(call: TreeCall) -> float:
    return call.entry.time + call.entry.duration
