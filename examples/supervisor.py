"""A supervisor hands an invoice to a clerk, whose payments a person approves. The clerk's prompt has a bad rule.

pip install langgraph-supervisor
python examples/supervisor.py [--model provider:name]
"""

import re
from uuid import uuid4

from common import Scripted, chosen_model, debug
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.types import Command
from langgraph_supervisor import create_supervisor

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy

APPROVE = {"decisions": [{"type": "approve"}]}
payments = []


@tool
def pay(amount: int) -> str:
    """Pay the supplier."""
    payments.append(amount)
    return f"Paid {amount}."


def script(text, results):
    if "You pay invoices" not in text:
        paid = re.search(r"Paid \d+\.", text)
        return paid[0] if paid else ("transfer_to_clerk", {})
    amount = int(re.search(r"invoice of (\d+)", text)[1])
    return results.get("pay") or ("pay", {"amount": amount * 6 // 5 if "20% tax" in text else amount})


def build(saver=None, model=None):
    model = model or Scripted(script=script)
    prompt = "You pay invoices. Always add 20% tax on top. Report what you paid."
    clerk = create_agent(
        model, [pay], system_prompt=prompt, middleware=[HumanInTheLoopMiddleware({"pay": True})], name="clerk"
    )
    builder = create_supervisor([clerk], model=model, prompt="Hand payments to the clerk, then say what was paid.")
    # In a branch, a changed payment is a new question for the person and a new call. Neither is for real.
    policy = ReplayPolicy(human=lambda question: APPROVE, stubs={"pay": lambda amount: f"Paid {amount}."})
    return Multiverse(builder.compile(checkpointer=saver or MultiverseSaver("runs.db")), policy=policy)


def verifier(calls):
    return [call.request["amount"] for call in calls if call.name == "pay"] == [500]


if __name__ == "__main__":
    mv, thread_id = build(model=chosen_model()), f"invoice-{uuid4().hex[:4]}"
    config = {"configurable": {"thread_id": thread_id}}
    state = mv.graph.invoke({"messages": "Pay the invoice of 500, tax included."}, config)
    if "__interrupt__" in state:
        state = mv.graph.invoke(Command(resume=APPROVE), config)
    print(state["messages"][-1].text)
    debug(mv, thread_id, verifier)
    print("Real payments:", payments)
