"""Who answers a call. This is where the promise of no repeated side effect is kept.

A replay has a list of responders, and asks them in order. A call is made for real only by a responder that says so,
and the last of a policy's list refuses whatever is left.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from langgraph_multiverse.interventions.responses import UNANSWERED, faults
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.replay.calls.pending import PendingCall
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.sync_async import Work, sleep


class Response(NamedTuple):
    """A responder's answer, which may itself be None."""

    value: Any


class Responder(Protocol):
    """One way of answering calls. Each replay has responders of its own, so they may keep state."""

    def match(self, call: PendingCall) -> None:
        """Set `call.recorded`, if this responder serves from a record. It comes before interventions see the call."""
        return

    def respond(self, call: PendingCall) -> Work[Response | None]:
        """The answer, or None to ask the next responder. One that answers sets the call's source first."""

    def observe(self, replay: ReplayState, served: CallEntry) -> None:
        """Follow a call that was served from the record, by itself or inside something that was."""
        return


def answer(call: PendingCall, responders: Sequence[Responder]) -> Work[Any]:
    """The response that the graph gets: the first responder's, as the replay's interventions change it."""
    for responder in responders:
        responder.match(call)
    running, frame = call.running, call.frame
    if call.recorded and frame.chunks is None:  # A stream's reader may make other calls before it ends.
        yield from running.wait_to_answer(frame, call.recorded)
    elif call.recorded is None and call.hint is None:
        yield from running.cancel_if_never_begun(frame)
    # What is served from the record has been through the interventions that shaped that record.
    bindings = call.replay.new_bindings if call.recorded else call.replay.bindings
    for fault in faults(bindings, call.location, call.details):
        yield from sleep(fault.delay)
        if fault.error is not None:
            running.release(call.recorded)  # A retry is served what this call would have got.
            running.patched(frame)
            raise fault.error
    if (response := call.substitute(bindings)) is UNANSWERED:
        response = yield from _first_response(call, responders)
    else:
        running.patched(frame)
    if (edited := call.edit(bindings, response)) is not response:
        running.patched(frame)
    return edited


def _first_response(call: PendingCall, responders: Sequence[Responder]) -> Work[Any]:
    for responder in responders:
        if (response := (yield from responder.respond(call))) is not None:
            return response.value
    raise AssertionError(f"No responder answered {call.name}.")
