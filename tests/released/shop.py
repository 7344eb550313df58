"""The graph behind the released files. It must stay as it is, so it shares nothing with other tests."""

from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from pydantic import BaseModel

from langgraph_multiverse import Multiverse, now

PROMPT = "You refund orders. " + " ".join(f"Rule {number}: be kind to customer {number}." for number in range(40))
LIVE = []
"""What has run for real."""


class Order(BaseModel):
    id: str
    photo: bytes


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    order: Order
    approved: str


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        LIVE.append("model")
        call = {"name": "get_price", "args": {"item": messages[-1].text}, "id": f"call-{len(messages)}"}
        asks = messages[-1].type == "human"
        answer = AIMessage("", tool_calls=[call]) if asks else AIMessage(f"Refunded {messages[-1].text}.")
        return ChatResult(generations=[ChatGeneration(message=answer)])


@tool
def get_price(item: str) -> str:
    """The price of an item."""
    LIVE.append("get_price")
    return f"{len(item) * 10} €"


def model(state):
    return {"messages": [ScriptedModel().invoke([SystemMessage(PROMPT), *state["messages"]])]}


def approve(state, runtime):
    answer = interrupt({"refund": state["order"].id})
    runtime.store.put(("refunds",), state["order"].id, {"answer": answer})
    return {"approved": f"{answer} at {now().isoformat()}"}


def shop(saver):
    approval = StateGraph(State).add_node(approve).add_edge(START, "approve").compile()
    builder = StateGraph(State).add_node(model).add_node("tools", ToolNode([get_price])).add_node("approval", approval)
    builder.add_edge(START, "model").add_edge("tools", "model").add_edge("approval", END)
    builder.add_conditional_edges("model", lambda state: "tools" if state["messages"][-1].tool_calls else "approval")
    return Multiverse(builder.compile(checkpointer=saver, store=InMemoryStore()))
