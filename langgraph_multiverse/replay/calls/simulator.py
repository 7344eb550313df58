"""Having a model invent a tool's result."""

import json
from typing import Any

from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.failures import summary
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.providers.prices import usage_of
from langgraph_multiverse.replay.calls.live_models import ask_model
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import plain

INSTRUCTIONS = (
    "You stand in for a tool in a test of an agent. You are given the tool's description, real calls of it from "
    "another run, the calls that this run has made so far, and a new call. Reply with a plausible result for the new "
    "call, in the same format, and nothing else. It must agree with this run's calls: what they changed stays changed."
)
EXAMPLES = 3
"""How many of the tool's recorded calls it is shown, the latest, for the format of a result."""
REMEMBERED = 100
"""The most calls of this run that it is shown, the latest."""


class Simulator(Responder):
    """Asks `ReplayPolicy.simulator`, and shows it the replay's earlier calls, so that a read follows its write."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or (given := call.policy.simulator) is None:
            return None
        call.leave_record("simulated")
        replay = call.replay
        with replay.lock:
            made = [each for each in replay.tree.entries if type(each) is CallEntry and each.kind in ("tool", "effect")]
        case = {
            "tool": call.name,
            "description": call.description,
            "real_calls": [_shown(each.entry) for each in replay.matcher.of_name(call.name)[-EXAMPLES:]],
            "calls_so_far": [{"tool": each.name, **_shown(each)} for each in made[-REMEMBERED:]],
            "new_call": plain(call.details.arguments),
        }
        model = replay.plan.assistant.model("simulator", None if given is True else given)
        reply = yield from ask_model(replay, model, [("system", INSTRUCTIONS), ("user", json.dumps(case))])
        call.frame.extra.update(paid=tokens_of(reply), usage=list(usage_of(reply)))
        return Response(str(reply.text))


def _shown(call: CallEntry) -> dict[str, Any]:
    outcome = {"error": summary(call.error)} if call.error else {"result": plain(result_of(thaw(call.response)))}
    return {"arguments": thaw(call.request[0]), **outcome}
