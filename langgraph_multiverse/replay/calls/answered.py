"""Answering a call with what a person typed for it, or as it was answered on the way to such a call."""

from copy import deepcopy

from langgraph_multiverse.history.answers import BranchAnswers, place_of
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.recorded import Recorded
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.sync_async import Work


class Answered(Responder):
    """Serves what a person typed for a branch's blocked calls, and repeats the unrecorded answers that led to them."""

    def __init__(self, answers: BranchAnswers, recorded: Recorded) -> None:
        self._answers = answers
        self._recorded = recorded

    def respond(self, call: PendingCall) -> Work[Response | None]:
        place = place_of(call.running.step, call.frame.label)
        if place in self._answers.typed:
            call.leave_record("stub")
            return Response(deepcopy(self._answers.typed[place]))
        if (earlier := self._answers.calls.get(place)) is None:
            return None
        call.leave_record("recorded")
        try:
            if isinstance(call, ToolCall):
                return Response((yield from self._recorded.serve_tool(call, earlier)))
            return Response((yield from call.serve(earlier)))
        finally:
            if earlier.entry.source != "live":  # What was made up stays marked as such.
                call.frame.source = earlier.entry.source
