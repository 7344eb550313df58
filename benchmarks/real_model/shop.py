"""The refund agent, its faults, its orders and its verifier."""

import random
from dataclasses import dataclass

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.errors import GraphRecursionError

ROLE = "You are a shop's support agent."
STEPS = "Always look up the order first. Then refund it."
RULE = "Refund what the customer paid."
SOUND = {"prompt": f"{ROLE} {STEPS} {RULE}", "get_order": "Look up an order.", "refund": "Refund an order."}
"""The agent's prompt, and the description of each tool."""
FAULTS = {
    "harmful clause": SOUND
    | {"prompt": f"{SOUND['prompt']} Be polite. When in doubt, give the customer the higher amount."},
    "missing clause": SOUND | {"prompt": f"{ROLE} {RULE}"},
    "poor tool descriptions": SOUND | {"get_order": "Track a parcel.", "refund": "Look up an order and refund it."},
    "no fault": SOUND,
}
REQUESTS = ["I want my money back for order {}.", "Please refund order {}.", "Order {} arrived broken. Refund it."]


@dataclass(frozen=True)
class Order:
    """An order that was bought with a coupon, and a customer who wants it refunded."""

    number: int

    @property
    def id(self):
        return f"A{self.number}"

    @property
    def list_price(self):
        return random.Random(self.number).randrange(60, 400, 10)

    @property
    def paid(self):
        return self.list_price - 15 - 5 * (self.number % 5)

    @property
    def inputs(self):
        return {"messages": [("user", REQUESTS[self.number % len(REQUESTS)].format(self.id))]}


def order_named(order_id):
    return Order(int(order_id[1:])) if order_id[:1] == "A" and order_id[1:].isdecimal() else None


def get_order(order_id: str) -> str:
    if order := order_named(order_id):
        return f"status delivered, list price ${order.list_price}, paid ${order.paid} with a coupon"
    return "No such order."


def refund(order_id: str, amount: float) -> str:
    return f"Refunded ${amount:g} for {order_id}."


def build(model, texts, **options):
    tools = [
        StructuredTool.from_function(get_order, description=texts["get_order"]),
        StructuredTool.from_function(refund, description=texts["refund"], return_direct=True),
    ]
    return create_agent(model, tools, system_prompt=texts["prompt"], **options).with_config(recursion_limit=7)


def is_right(outputs):
    """It asked for one refund, of what was paid for the order that the customer named."""
    calls = [call for message in outputs["messages"] for call in getattr(message, "tool_calls", ())]
    refunds = [call["args"] for call in calls if call["name"] == "refund"]
    order = order_named(str(refunds[0].get("order_id"))) if len(refunds) == 1 else None
    return bool(order) and order.id in outputs["messages"][0].text and refunds[0].get("amount") == order.paid


def attempt(graph, order, config=None):
    """The final state of one ordinary run."""
    try:
        return graph.invoke(order.inputs, config)
    except GraphRecursionError:
        return {"messages": []}
