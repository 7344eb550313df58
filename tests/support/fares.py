"""A small travel agent with a scripted model: it looks up a fare, refunds it and reports."""

from langchain.agents import create_agent
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy
from tests.support.models import ScriptedModel, call

PROMPT = "You refund fares. Always round up."
STUBS = ReplayPolicy(stubs={"refund": "ok"})


def answer(request):
    if request.last.type == "human":
        return call("get_fare", city=request.last.text.split()[-1])
    if request.last.name == "get_fare":
        fare = int(request.last.text.split()[0])
        return call("refund", amount=500 if "round up" in request.system else fare)
    return f"Refunded {request.messages[-2].tool_calls[0]['args']['amount']} USD."


def refunds_the_fare(outputs):
    return outputs["messages"][-1].text == "Refunded 480 USD."


class Fares:
    """`ran` lists the tools that ran for real."""

    def __init__(self, location=":memory:", *, prompt=PROMPT, fare="480 USD", script=answer, serde=None):
        self.ran = []

        @tool
        def get_fare(city: str) -> str:
            """The fare to a city."""
            self.ran.append("get_fare")
            return fare

        @tool
        def refund(amount: int) -> str:
            """Refund an amount."""
            self.ran.append("refund")
            return "ok"

        self.model = ScriptedModel(script)
        self.saver = MultiverseSaver(location, serde=serde)
        self.graph = create_agent(self.model, [get_fare, refund], system_prompt=prompt, checkpointer=self.saver)
        self.mv = Multiverse(self.graph)

    def ask(self, thread_id="t", text="Refund my trip to Paris", **configurable):
        self.mv.graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread_id, **configurable}})
        return self.mv.run(thread_id)
