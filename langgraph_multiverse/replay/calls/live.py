"""The responders that make a call for real."""

from functools import partial

from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult

from langgraph_multiverse.replay.calls.pending import ModelCall, PendingCall, RetrieverCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.live_models import call_model
from langgraph_multiverse.replay.scopes import apart, permitted
from langgraph_multiverse.sync_async import Work, blocking


class LiveReads(Responder):
    """Asks models and retrievers, which change nothing."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ModelCall | RetrieverCall):
            return None
        call.leave_record("live")
        if isinstance(call, ModelCall):
            return Response((yield from call_model(call.replay, call.live, call.request, message_of)))
        return Response((yield from permitted(call.replay, call.live)))


class LiveTools(Responder):
    """Runs the tools that `ReplayPolicy.live_tools` names, and notes each call in the audit trail."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or call.name not in call.policy.live_tools:
            return None
        call.leave_record("live")
        base_run, details = call.replay.base_run, {"tool": call.name, "branch_id": call.replay.plan.branch_id}
        yield from apart(partial(blocking, base_run.history.store.audit, "live_tool", base_run.run.thread_id, details))
        return Response((yield from permitted(call.replay, call.live)))


class Live(Responder):
    """Makes every call. Only a resume has it."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        call.leave_record("live")
        return Response((yield from permitted(call.replay, call.live)))


def message_of(result: ChatResult) -> BaseMessage | None:
    return result.generations[0].message if result.generations else None
