"""Refusing a call: one that no responder may answer, or one that went round the responders."""

from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage

from langgraph_multiverse.history.answers import place_of
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls.live import message_of
from langgraph_multiverse.replay.calls.live_models import call_model
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.provider_actions import check_provider_actions
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.scopes import GuardedScope, guarded_scope
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import plain


class Block(Responder):
    """Ends the replay with an error that shows the call beside the nearest on record."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        call.leave_record("patched")
        near = call.recorded or call.hint or next(iter(call.replay.matcher.of_name(call.name)), None)
        then = thaw(near.entry.request[0]) if near else None
        why = call.obstacle if isinstance(call, ToolCall) else None
        message = error_messages.blocked_action(call.where, call.name, plain(call.details.arguments), then, why or "")
        call.replay.block(call.name, message, place=place_of(call.running.step, call.frame.label))


def refuse_unrecorded_tool(name: str) -> None:
    """A tool, an effect or a graph that no callback of ours saw runs only if the policy names it."""
    if scope := guarded_scope():
        scope.replay.notes.note_escape(name)
        if name not in scope.replay.policy.live_tools:
            scope.replay.block(name, error_messages.escaped(_where(scope), name))


def unrecorded_model_call(
    scope: GuardedScope,
    live: Callable[[], Work[Any]],
    request: LiveRequest,
    reply: Callable[[Any], BaseMessage | None] = message_of,
) -> Work[Any]:
    """Make a model call that no callback of ours saw, or end the replay if it may make no live call here.

    The call is not in the base run's record, and this replay's will lack it too.
    """
    replay = scope.replay
    replay.notes.note_escape("a model call")
    if replay.policy.models == "recorded" or scope.running is None or scope.running.is_kept:
        replay.diverge(error_messages.escaped(_where(scope), "a model"))
    yield from check_provider_actions(replay, _where(scope), replay.policy, request)
    return (yield from call_model(replay, live, request, reply))


def refuse_unrecorded_retriever(scope: GuardedScope) -> None:
    """End a replay that makes no live call at a retriever that no callback of ours saw. Any other only notes it."""
    scope.replay.notes.note_escape("a retriever")
    if scope.replay.policy.models == "recorded":
        scope.replay.diverge(error_messages.escaped("A node", "a retriever"))


def _where(scope: GuardedScope) -> str:
    return scope.replay.where(scope.running.step) if scope.running else "A tool"
