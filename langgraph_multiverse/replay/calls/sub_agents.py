"""Running a tool that hands its work to a sub-agent, so that the sub-agent's calls can be answered one by one."""

from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.guard.scope import Action
from langgraph_multiverse.replay.state.scopes import GuardedScope, within
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import plain


class SubAgent(Responder):
    """Enters such a tool. Its own code is guarded, and the calls inside it go to the responders again."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or not delegates(call):
            return None
        is_live = call.name in call.policy.live_tools
        # A stub answers calls that are not on record. It must not hide a change made inside one that is.
        if is_live or (call.name in call.policy.stubs and not (call.recorded and call.obstacle)):
            return None
        return Response((yield from enter(call)))


def delegates(call: ToolCall) -> bool:
    """Whether a tool does its work through calls that are recorded themselves, as a sub-agent's or a handoff's are."""
    return call.is_transparent or any(each.has_subgraph for each in call.replay.matcher.of_name(call.name))


def enter(call: ToolCall) -> Work[object]:
    """Run a tool's own code under the guard. Only what it does inside can make the replay leave the record."""
    call.frame.source = "patched"
    return within(_SubAgentScope(call), call.live)


class _SubAgentScope(GuardedScope):
    """Blocks what an entered tool would itself do outside, unless the policy names it among its live nodes."""

    def __init__(self, call: ToolCall) -> None:
        super().__init__(call.replay, call.running)
        self._call = call

    def decide(self, action: Action) -> None:
        call = self._call
        if call.name not in call.policy.live_nodes:
            why = f"which has to run for its sub-agent, but was about to make {action}"
            arguments = plain(call.details.arguments)
            self.replay.block(call.name, error_messages.blocked_action(call.where, call.name, arguments, None, why))
