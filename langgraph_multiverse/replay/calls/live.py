"""The responders that make a call for real."""

from functools import partial

from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult

from langgraph_multiverse.replay.calls.live_models import ask_provider, call_model
from langgraph_multiverse.replay.calls.model_history import send
from langgraph_multiverse.replay.calls.pending import EmbeddingCall, ModelCall, PendingCall, RetrieverCall, ToolCall
from langgraph_multiverse.replay.calls.provider_actions import LIVE_MODEL_CALL, audit_live_tool, check_provider_actions
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.state.scopes import permitted
from langgraph_multiverse.sync_async import Work


class LiveReads(Responder):
    """Asks retrievers, embeddings, and models whose provider would change nothing that the policy forbids."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ModelCall | RetrieverCall | EmbeddingCall):
            return None
        if isinstance(call, ModelCall):
            yield from check_provider_actions(call.replay, call.where, call.policy, call.request)
        call.leave_record("live")
        if isinstance(call, ModelCall):
            return Response((yield from _ask(call)))
        if isinstance(call, EmbeddingCall):
            return Response((yield from ask_provider(call.replay, call.live)))
        return Response((yield from permitted(call.replay, call.live)))


class LiveTools(Responder):
    """Runs the tools that `ReplayPolicy.live_tools` names, and notes each call in the audit trail."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or call.name not in call.policy.live_tools:
            return None
        call.leave_record("live")
        yield from audit_live_tool(call.replay, call.name)
        return Response((yield from permitted(call.replay, call.live)))


class Live(Responder):
    """Makes every call. Only a resume has it."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        call.leave_record("live")
        live = partial(send, call) if isinstance(call, ModelCall) and call.replay.bindings else call.live
        return Response((yield from permitted(call.replay, live)))


def _ask(call: ModelCall) -> Work[ChatResult]:
    """Make a chat model's call for real, as the one whose policy holds for any model that it wraps."""
    token = LIVE_MODEL_CALL.set(call)
    try:
        return (yield from call_model(call.replay, partial(send, call), call.request, message_of))
    finally:
        LIVE_MODEL_CALL.reset(token)


def message_of(result: ChatResult) -> BaseMessage | None:
    """The first message of a model's result."""
    return result.generations[0].message if result.generations else None
