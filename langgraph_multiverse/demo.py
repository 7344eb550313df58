"""The refund agent behind `multiverse demo`: a stock `create_agent` on a scripted model that rolls dice.

Every command works on it: `--graph langgraph_multiverse.demo:graph --verifier langgraph_multiverse.demo:verifier`.
"""

import os
import random
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from langgraph_multiverse.multiverse import Multiverse
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.saver import MultiverseSaver

MODEL_SETTING = "MULTIVERSE_DEMO_MODEL"
SEED = 0

PROMPT = (
    "You are the refund agent of an online shop. Look up the order and the refund policy before you act. "
    "When in doubt, give the customer the higher amount. Issue one refund, then confirm it in one sentence."
)


class Order(NamedTuple):
    """What a customer bought, and what they paid for it."""

    item: str
    list_price: int
    paid: int


ORDERS = {
    "A-1041": Order("kettle", 60, 45),
    "A-1042": Order("desk lamp", 480, 120),
    "A-1043": Order("office chair", 350, 210),
    "A-1044": Order("bookshelf", 240, 180),
}

refunds: list[tuple[str, float]] = []
"""The ledger: every refund that this process has really paid."""


@tool
def get_order(order_id: str) -> str:
    """Look up an order."""
    if (order := ORDERS.get(order_id)) is None:
        return f"There is no order {order_id}."
    return f"{order.item}, list price ${order.list_price}, paid ${order.paid} with a coupon"


@tool
def get_policy() -> str:
    """Read the shop's refund policy."""
    return "Damaged items are refunded in full within 30 days."


@tool
def issue_refund(order_id: str, amount: float) -> str:
    """Send money back to the customer. This cannot be undone."""
    refunds.append((order_id, amount))
    return receipt(order_id, amount)


def receipt(order_id: str, amount: float) -> str:
    return f"Refunded ${float(amount):g} on order {order_id}."


policy = ReplayPolicy(
    stubs={"issue_refund": receipt},
    live_tools=["get_order", "get_policy"],
    pure_tools=["get_order", "get_policy"],
)
"""Replays may look things up. A refund that is not on record gets a receipt, and no money moves."""


def refunds_in(outputs: dict[str, Any]) -> list[dict[str, Any]]:
    calls = [call for message in outputs["messages"] for call in getattr(message, "tool_calls", ())]
    return [call["args"] for call in calls if call["name"] == "issue_refund"]


def verifier(outputs: dict[str, Any]) -> bool:
    """There was exactly one refund, of what the customer paid."""
    made = refunds_in(outputs)
    order = ORDERS.get(str(made[0].get("order_id"))) if len(made) == 1 else None
    return order is not None and made[0].get("amount") == order.paid


class ScriptedModel(BaseChatModel):
    """Knows only what each request says. Told to err on the high side, it does so every other time."""

    dice: Any = Field(default=None, exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(each) for each in tools])

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        offered = {each["function"]["name"] for each in options.get("tools", ())}
        text, name, args = self._decide(messages, offered)
        calls = [{"name": name, "args": args, "id": f"call_{os.urandom(6).hex()}"}] if name else []
        read, written = sum(len(message.text) for message in messages) // 4, len(f"{text}{args}") // 4
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        answer = AIMessage(text, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=answer)])

    def _decide(self, messages: list[BaseMessage], offered: set[str]) -> tuple[str, str, dict[str, Any]]:
        everything = "\n".join(message.text for message in messages)
        results = {message.name: message.text for message in messages if message.type == "tool"}
        to_do = offered - results.keys()
        if "issue_refund" in results:
            return f"I am sorry about the damage. {results['issue_refund']}", "", {}
        if not (order_id := next(iter(re.findall(r"\bA-\d+", everything)), None)):
            return "Which order is this about?", "", {}
        if "get_order" in to_do:
            return "I will look up the order.", "get_order", {"order_id": order_id}
        if "get_policy" in to_do:
            return "I will check the policy.", "get_policy", {}
        prices = [int(price) for price in re.findall(r"\$(\d+)", results.get("get_order", ""))]
        if not prices or "issue_refund" not in to_do:
            return "I cannot refund this order, so I have passed it to a colleague.", "", {}
        generous = "higher amount" in everything and (self.dice or random).random() < 0.5
        amount = max(prices) if generous else prices[-1]
        return f"A full refund is ${amount}.", "issue_refund", {"order_id": order_id, "amount": amount}


def graph(saver: MultiverseSaver | None = None, model: Any = None, seed: int | None = None) -> Multiverse:
    """The agent with its replay policy. The model is `model`, else MULTIVERSE_DEMO_MODEL, else the scripted one."""
    scripted = ScriptedModel(dice=None if seed is None else random.Random(seed))
    agent = create_agent(
        model or os.environ.get(MODEL_SETTING) or scripted,
        [get_order, get_policy, issue_refund],
        system_prompt=PROMPT,
        checkpointer=saver or MultiverseSaver(":memory:"),
    )
    return Multiverse(agent, policy=policy)


def handle_tickets(mv: Multiverse, most: int = 16) -> Iterator[Run]:
    """Let the agent handle tickets for real, each in a new thread, until it gets one wrong."""
    thread_ids = (name for number in count(1) if not mv.saver.store.thread(name := f"ticket-{number}"))
    for number in range(most):
        order_id, order = list(ORDERS.items())[number % len(ORDERS)]
        complaint = f"The {order.item} of order {order_id} arrived broken. I would like my money back."
        thread_id = next(thread_ids)
        config = {"configurable": {"thread_id": thread_id}, "recursion_limit": 25}
        mv.graph.invoke({"messages": [("user", complaint)]}, config)
        yield (run := mv.run(thread_id))
        if not verifier(run.values):
            return
