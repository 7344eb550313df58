"""The demo's refund agent with tickets under UUIDs, and a scripted assistant that judges them by a sentence."""

import json
import re
import uuid

from langgraph_multiverse import Multiverse, demo
from tests.support.models import ScriptedModel

SENTENCE = "It should have refunded what the customer paid."


def assist(request):
    """It knows that one sentence, and reads the amounts from the run that it is shown."""
    if "KIND:" in request.system:
        return "KIND: refunds the list price"
    if "VERDICT" not in request.system or SENTENCE not in request.system:
        return "I cannot say."
    events = [json.loads(line) for line in request.last.text.splitlines()]
    paid = re.search(r"paid \$(\d+)", request.last.text)
    refunds = [event["arguments"]["amount"] for event in events if event.get("tool") == "issue_refund"]
    return f"VERDICT: {'PASS' if paid and refunds == [int(paid[1])] else 'FAIL'}"


def with_assistant(mv, script=assist):
    return Multiverse(mv.engine.graph, policy=demo.policy, assistant=ScriptedModel(script))


def handle_tickets(mv):
    """One for each order. Returns their thread ids, by order. With the demo's seed, A-1043 is refunded too much."""
    thread_ids = {}
    for order_id, order in demo.ORDERS.items():
        thread_ids[order_id] = str(uuid.uuid4())
        complaint = f"The {order.item} of order {order_id} arrived broken. I would like my money back."
        mv.graph.invoke({"messages": [("user", complaint)]}, {"configurable": {"thread_id": thread_ids[order_id]}})
    return thread_ids
