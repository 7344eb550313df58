"""Having a model invent a tool's result."""

import json

from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.hashing import plain
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.live_models import ask_model, chat_model
from langgraph_multiverse.sync_async import Work

INSTRUCTIONS = (
    "You stand in for a tool in a test of an agent. Given the tool's description, calls of it that really "
    "happened, and a new call, reply with a plausible result for the new call, in the same format, and nothing else."
)


class Simulator(Responder):
    """Asks `ReplayPolicy.simulator`."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or call.policy.simulator is None:
            return None
        call.leave_record("simulated")
        examples = [
            {"arguments": thaw(each.entry.request[0]), "result": plain(result_of(thaw(each.entry.response)))}
            for each in call.replay.matcher.of_name(call.name)[-3:]
        ]
        case = {"tool": call.name, "description": call.description, "real_calls": examples}
        prompt = [("system", INSTRUCTIONS), ("user", json.dumps({**case, "new_call": plain(call.details.arguments)}))]
        reply = yield from ask_model(call.replay, chat_model(call.policy.simulator), prompt)
        call.frame.extra["paid"] = tokens_of(reply)
        return Response(str(reply.text))
